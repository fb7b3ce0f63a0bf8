"""Programs in the text form of thread IR that between them use all that the CUDA emitter can print."""

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)]
FLOATS = "float4_e2m1fn float8_e4m3fn float8_e5m2 float8_e8m0fnu float16 bfloat16 tfloat32 float32 float64".split()
TYPES = ["bool", *INTEGERS, *FLOATS]

ON_NUMBERS = "a + b; a - b; a * b; a * b + a; min(a, b); max(a, b); -a; abs(a); select(tid < 9, a, b); a < b".split(
    "; "
)
ON_INTEGERS = "a // b; a % b; trunc_div(a, b); trunc_mod(a, b); a << b; a >> b; popcount(a); leading_zeros(a)".split(
    "; "
)
ON_BITS = ["a & b", "a | b", "a ^ b", "bit_not(a)", "a == b", "a != b", "a <= b"]
ON_FLOATS = "a / b; fma(a, b, a); exp2(a); rsqrt(a); fast_log(a); fast_rcp(a); copysign(a, b); a == b".split("; ")


def bits(dtype):
    return {"bool": 8, "float4_e2m1fn": 4}.get(dtype) or int("".join(filter(str.isdigit, dtype.split("_")[0])))


def function(lines, head="", threads=128):
    """Has a tensor of each type, named after it."""
    parameters = ", ".join(f"all_{dtype}: {dtype}[65536]" for dtype in TYPES)
    body = "\n".join([f"buffers {', '.join(f'all_{dtype}' for dtype in TYPES)}", *lines])
    return f"function f({parameters}) disjoint {{ kernel k(bx < 1) threads(tid < {threads}) {head} {{\n{body}\n}} }}"


def arithmetic(lanes):
    lines = []
    for dtype in TYPES:
        operations = ON_NUMBERS + (ON_FLOATS if dtype in FLOATS else ON_INTEGERS + ON_BITS)
        vector = f"x{lanes}" if lanes > 1 else ""
        if bits(dtype) * lanes > 128:
            continue
        lines.append(f"if bx == {len(lines)} {{")
        lines.append(f"let a = all_{dtype}[tid * 8]{vector}; let b = all_{dtype}[tid * 8 + 1024]{vector}")
        for row, operation in enumerate(ON_BITS if dtype == "bool" else operations):
            lines.append(f"all_{dtype}[tid * 8 + {1024 * row + 2048}] = {dtype}{vector}({operation})")
        lines.append("}")
    return function(lines)


def conversions(lanes):
    vector = f"x{lanes}" if lanes > 1 else ""
    lines = []
    for row, source in enumerate(TYPES):
        lines.append(f"if bx == {row} {{ let a = all_{source}[tid * 2]{vector}")
        lines += [*(f"all_{to}[tid * 2 + 256] = {to}{vector}(a)" for to in TYPES), "}"]
    return function(lines)


def literals_and_bitcasts():
    lines = [f"all_{dtype}[tid] = {dtype}(1)" for dtype in TYPES]
    lines += [f"all_{dtype}[tid + 128] = {dtype}(-inf); all_{dtype}[tid + 256] = {dtype}(nan)" for dtype in FLOATS[4:]]
    lines += ["all_int32[tid + 128] = -2147483648", "all_int64[tid + 128] = int64(-9223372036854775808)"]
    lines += [
        f"all_{to}[tid + 512] = bitcast({to}, all_{source}[tid + 1024])"
        for source in TYPES[1:]
        for to in TYPES[1:]
        if bits(source) == bits(to)
    ]
    lines += ["all_int4[tid * 8] = bitcast(int4x8, all_float32[tid])", "all_float16[tid * 8] = float16x8((0.0))"]
    return function(lines)


def atomics():
    lines = []
    for dtype in (dtype for dtype in TYPES[1:] if bits(dtype) >= 8):
        lines.append(f"shared near_{dtype}: {dtype}[128] offset 0")
        for buffer in (f"all_{dtype}", f"near_{dtype}"):
            result, value = f"all_{dtype}[tid + 128]", f"all_{dtype}[tid + 256]"
            for operation in ("add", "max", "min", "store", *(["or"] if dtype in INTEGERS else [])):
                lines.append(f"atomic_{operation}(&{buffer}[tid], {value}, 0)")
                lines.append(f"{result} = atomic_{operation}(&{buffer}[tid], {value}, 4)")
            lines.append(f"{result} = atomic_load(&{buffer}[tid], 1)")
    for dtype, lanes in [(dtype, lanes) for dtype in ("float16", "bfloat16", "float32", "int32") for lanes in (2, 4)]:
        for buffer in (f"all_{dtype}", f"near_{dtype}"):
            add = f"atomic_add(&{buffer}[tid * 4], all_{dtype}[tid * 4 + 512]x{lanes}, 2)"
            lines += [add, f"eval {add}", f"let old = {add}", f"all_{dtype}[tid * 4 + 1024] = old"]
    return function(lines, "shared_bytes 1024")


def warps():
    everyone = "uint32(4294967295)"
    lines = [
        f"all_{dtype}[tid] = {operation}(all_{dtype}[tid], 1, {width}, {everyone})"
        for dtype in TYPES
        for operation, width in [("shuffle", 32), ("shuffle_xor", 32), ("shuffle_up", 16), ("shuffle_down", 8)]
    ]
    lines += [f"all_uint32[tid] = all_uint32[tid] + match_any(all_{dtype}[tid], {everyone})" for dtype in TYPES]
    lines += [
        f"all_float32[tid * 4] = shuffle_xor(all_float32[tid * 4]x4, 1, 32, {everyone})",
        "all_uint32[tid + 128] = ballot(tid < 5, active_mask()); sync_warp(-1); sync_block(); sync_grid()",
        "all_int32[tid] = sync_count(tid < 7) + grid_size(1); named_sync(1, 64); named_arrive(2, 128)",
    ]
    return function(lines, "cooperative")


def control():
    return function(
        [
            "local cell: float32[]; local table: int32[4]; local unread: int32[]; let unused = tid + 1",
            "view word: uint32[1] of cell; cell[] = 0.0; unread[] = 1",
            "for i in 0..4 unrolled { table[lookup(i, 2, 0, 3, 1)] = all_int32[tid + i * 128] }",
            "for i in 0..table[0] rolled { if i == table[1] { continue } else { if i == table[2] { break } } ",
            "cell[] = cell[] + all_float32[lookup(i % 3, 5, 9, 2)] }",
            "while cell[] < 9.0 { cell[] = cell[] * 2.0; if tid == table[3] { exit } }",
            "global G: float32[8] at &all_uint32[8]; G[tid] = word[0]",
            "local nibbles: uint4[8]; for i in 0..8 unrolled { nibbles[i] = tid + i }",
            "all_uint4[tid * 8] = nibbles[0]x8",
        ]
    )


def diagnostics():
    return function(
        [r'print("%lld \"%f\" 行\n", all_int8[tid], all_bfloat16[tid])', 'assert(all_int32[tid] < 3, "too large")']
    )


def imported():
    source = r"#define tid 3\n__device__ half_t twice(const half_t* x, uint n) { return x[n] + x[tid]; }"
    return function(
        [
            f'import "{source}"',
            'all_float16[tid] = extern(float16, "twice", &read all_float16[128], uint32(1)) * all_float16[tid]',
            'all_bfloat16[tid] = extern(bfloat16, "__float2bfloat16_rz", all_float32[tid]) + bfloat16(1.0)',
            'all_float32[tid] = extern(float32, "float", all_float8_e4m3fn[tid]) + float32(all_float8_e5m2[tid])',
        ]
    )


def products(sm):
    factors = [("float16", "float32"), ("float16", "float16"), ("bfloat16", "float32"), ("float32", "float32")]
    factors += [("int8", "int32"), ("uint8", "int32"), ("int4", "int32"), ("float64", "float64")]
    factors += [("float8_e4m3fn", "float32"), ("float8_e5m2", "float32")] if sm >= 89 else []
    lines = []
    for row, (dtype, total) in enumerate(factors):
        count = 128 // bits(dtype)
        lines.append(f"""if bx == {row} {{
            shared tile: {dtype}[{count * 128}] offset 0; local a: {dtype}[{count}]; local b: {dtype}[{count}]
            local sum: {total}[4]
            cp_async(&tile[tid * {count}], &read all_{dtype}[tid * {count}], 16, tid < 100)
            cp_async(&tile[tid * {count}], &read all_{dtype}[tid * {count}], 8, true)
            cp_async_commit(); cp_async_wait(0); sync_block()
            load_matrix(&a[0], &tile[tid * {count}], 4, 0); load_matrix(&b[0], &tile[tid * {count}], 2, 1)
            for i in 0..4 unrolled {{ sum[i] = 0 }}
            mma(&sum[0], &a[0], &b[0])
            for i in 0..4 unrolled {{ all_{total}[tid * 4 + i + 8192] = sum[i] }}
        }}""")
    lines.append("shared bar: uint64[1] offset 2048; mbar_init(&bar[0], 128); cp_async_arrive(&bar[0])")
    lines.append("mbar_arrive(&bar[0]); mbar_wait(&bar[0], 0); fence_proxy_async()")
    return function(lines, "shared_bytes 2056")


def hopper():
    factors = [("float16", "float32"), ("float16", "float16"), ("bfloat16", "float32"), ("float32", "float32")]
    factors += [("int8", "int32"), ("float8_e4m3fn", "float32")]
    lines = [
        "tensor_map map: float16[64, 1024] byte_strides [128] of all_float16 box [64, 64] swizzle 128",
        "shared bar: uint64[1] offset 32768; shared panel: float16[4096] offset 0",
        "if 128 <= tid { shrink_registers(24); if tid == 128 { tma_prefetch_map(map); mbar_expect(&bar[0], 4096)",
        "mbar_arrive_expect(&bar[0], 4096); tma_load(&panel[0], map, &bar[0], 0, bx * 64)",
        "tma_store(&panel[0], map, 0, 64); tma_add(&panel[0], map, 0, 128); tma_commit(); tma_wait(0) }; exit }",
        "grow_registers(232); mbar_wait(&bar[0], 0)",
    ]
    for row, (dtype, total) in enumerate(factors):
        count, mn_major = 128 // bits(dtype), int(bits(dtype) == 16)
        descriptor = "descriptor(&tile[0], step * 32, 16, 1024, 128)"
        lines.append(f"""if bx == {row} {{
            shared tile: {dtype}[4096] offset 0; local a: {dtype}[{count}]; local sum: {total}[32]
            load_matrix(&a[0], &tile[tid * {count}], 4, 0); pin_registers(&a[0], {count}); wgmma_fence()
            for step in 0..2 unrolled {{
                wgmma(&sum[0], {descriptor}, {descriptor}, 0 < step, 64, {mn_major}, 0)
                wgmma(&sum[0], &a[0], {descriptor}, true, 64, 0, {mn_major})
            }}
            wgmma_commit(); wgmma_wait(0); pin_registers(&sum[0], 32)
            store_matrix(&panel[tid * 8], &sum[0], 4, 0)
            for i in 0..32 unrolled {{ all_{total}[tid + i * 128] = sum[i] }}
        }}""")
    return function(lines, "min_blocks 2 shared_bytes 32776", threads=256)


def programs(arch):
    """For sm_90a all of them; for the others, those that print differently there."""
    sm = int(arch[3:5])
    found = {"conversions x1": conversions(1), "conversions x2": conversions(2), "products": products(sm)}
    if sm != 89:
        found |= {"arithmetic x1": arithmetic(1), "arithmetic x2": arithmetic(2), "atomics": atomics()}
    if sm == 90:
        found["arithmetic x4"] = arithmetic(4)
        found |= {
            make.__name__: make() for make in (literals_and_bitcasts, warps, control, diagnostics, imported, hopper)
        }
    return found
