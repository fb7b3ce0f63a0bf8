from tilewright.layout import *
