kvlane_part(kernels
  SOURCES walk.cc cpu/copy.cc cpu/copy_runs.cc
  USES core
  LIBRARIES PkgConfig::libhwy)
