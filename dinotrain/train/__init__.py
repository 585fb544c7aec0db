"""Training. Start with `step.py`; `trainer.py` is the loop around it, and `setup.py` builds both."""
