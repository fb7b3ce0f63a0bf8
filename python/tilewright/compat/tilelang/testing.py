from tilewright.testing import *
