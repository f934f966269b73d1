"""Files and cells: from what people save to named columns."""
