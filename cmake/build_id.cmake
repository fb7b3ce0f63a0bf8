# Writes OUTPUT, which defines build_id() as a digest of the core's sources under ROOT. The caches are keyed on it.
file(GLOB_RECURSE sources ${ROOT}/src/* ${ROOT}/python/bindings/*)
foreach(source ${sources})
  file(SHA256 ${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA1 id ${digests})
file(WRITE ${OUTPUT} "#include \"runtime/library.h\"\nstd::string tw::runtime::build_id() { return \"${id}\"; }\n")
