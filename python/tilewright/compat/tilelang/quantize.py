from tilewright.quantize import *
