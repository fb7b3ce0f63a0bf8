from tilewright.tools.analyzer import *
from tilewright.tools.plots import *
