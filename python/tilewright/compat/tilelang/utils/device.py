from tilewright.utils import get_current_device
