from tilewright.language import *
