from tilewright.language.dtypes import *
