from tilewright.language.intrinsics.sparse import *
