from tilewright.autotuner import *
