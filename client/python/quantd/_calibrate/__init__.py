"""`python -m quantd calibrate`: the method gptq for a whole model, one block at a time."""
