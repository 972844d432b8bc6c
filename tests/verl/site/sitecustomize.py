"""A dozen processes import torch or veRL, and a fifth of that time would go to collecting no garbage."""

import gc

gc.set_threshold(200_000)
