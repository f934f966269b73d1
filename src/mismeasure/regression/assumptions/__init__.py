"""What a regression assumes and its data can test: a file for each kind of part."""
