from tilewright.upstream.capabilities import (
    get_target_arch,
    get_target_compute_version,
    have_bf16,
    have_fp8,
    have_fp16,
    have_int8,
    have_mbarrier,
    have_pdl,
    have_tensorcore,
    have_tma,
    is_hopper,
    parse_compute_version,
)
