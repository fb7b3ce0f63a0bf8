from tilewright.utils import get_num_sms
