from tilewright.cuda.intrinsics import *
