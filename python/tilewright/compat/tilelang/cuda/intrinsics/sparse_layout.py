from tilewright.cuda.intrinsics.sparse import *
