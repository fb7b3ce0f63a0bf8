from tilewright.upstream.utils import (
    get_prim_func_name,
    is_fragment,
    is_global,
    is_local,
    is_shared,
    is_shared_dynamic,
    retrieve_shape,
    retrieve_stride,
)
