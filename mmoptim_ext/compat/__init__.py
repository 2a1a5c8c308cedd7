"""Each use of a private name of MMEngine, torch or DeepSpeed, with the versions it was read in."""
