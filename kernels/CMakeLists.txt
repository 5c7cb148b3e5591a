kvlane_part(kernels HOT
  SOURCES marlin.cc quantize.cc walk.cc cpu/activation.cc cpu/convert.cc cpu/copy.cc
          cpu/copy_runs.cc cpu/product.cc cpu/recode.cc cuda/moves.cc
  USES core
  LIBRARIES PkgConfig::libhwy)
# Highway includes each of these once for every instruction set.
set_source_files_properties(cpu/activation.cc cpu/convert.cc cpu/copy_runs.cc cpu/product.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add rounds once where the documented arithmetic rounds twice.
target_compile_options(kvlane_kernels PRIVATE -ffp-contract=off)
