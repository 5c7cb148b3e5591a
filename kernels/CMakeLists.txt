kvlane_part(kernels
  SOURCES marlin.cc quantize.cc walk.cc cpu/activation.cc cpu/convert.cc cpu/copy.cc
          cpu/copy_runs.cc cpu/product.cc cpu/recode.cc cuda/moves.cc
  USES core
  LIBRARIES PkgConfig::libhwy)
# A fused multiply-add rounds once where the documented arithmetic rounds twice.
target_compile_options(kvlane_kernels PRIVATE -ffp-contract=off)
