from tilewright.tools.analyzer import *
