"""Plan the flows. `common/contracts/pipeline.py` declares the pipeline that they fill."""
