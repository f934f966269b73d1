"""Mode finding, samplers, diagnostics and the batch driver. Nothing here knows a model."""
