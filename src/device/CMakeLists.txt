kvlane_part(device SOURCES gpu.cc work.cc USES kernels memory)

if(KVLANE_HAS_CUDA)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  kvlane_fatbin(${fatbin} ${PROJECT_SOURCE_DIR}/kernels/cuda/entries.cu)
  add_custom_command(OUTPUT fatbin.cc DEPENDS ${fatbin} VERBATIM
    COMMAND ${CUDAToolkit_BIN_DIR}/bin2c --type longlong --name kvlane_fatbin ${fatbin} > fatbin.cc)
  target_sources(kvlane_device PRIVATE cuda.cc driver.cc fatbin.cc)
  target_include_directories(kvlane_device SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(kvlane_device PRIVATE ${CMAKE_DL_LIBS})
  # So that CI, which has a toolkit, compiles and lints it too.
  if(KVLANE_TESTS)
    add_library(kvlane_no_cuda OBJECT no_cuda.cc)
    target_link_libraries(kvlane_no_cuda PRIVATE kvlane_device kvlane_flags)
  endif()
else()
  target_sources(kvlane_device PRIVATE no_cuda.cc)
endif()
