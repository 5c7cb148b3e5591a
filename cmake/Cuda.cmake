# The CUDA Toolkit is optional. Kernels are compiled into one fatbin that the library holds as data,
# and the driver is loaded on first use, so nothing of CUDA's is linked.

set(KVLANE_CUDA "$ENV{KVLANE_CUDA}" CACHE STRING
    "ON, OFF, or by default AUTO: if a CUDA Toolkit of 12.0 or later is found")
if(KVLANE_CUDA STREQUAL "")
  set(KVLANE_CUDA AUTO)
endif()

if(KVLANE_CUDA)
  find_package(CUDAToolkit 12.0 QUIET)
endif()
if(KVLANE_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  set(KVLANE_HAS_CUDA ON)
elseif(KVLANE_CUDA AND NOT KVLANE_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "KVLANE_CUDA is on, but no CUDA Toolkit of 12.0 or later was found; put its "
                      "nvcc on the PATH, or set CUDAToolkit_ROOT")
endif()

# kvlane_fatbin(<name> <source>): makes <name>.cc, whose array <name> holds machine code for each
# architecture that the toolkit knows, and PTX of the last for later ones.
function(kvlane_fatbin name source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 80 89 90 100)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
      set(last compute_${architecture})
    endif()
  endforeach()
  if(KVLANE_WERROR)
    list(APPEND flags --Werror=all-warnings)
  endif()
  get_target_property(expected tl::expected INTERFACE_INCLUDE_DIRECTORIES)
  list(REMOVE_ITEM expected ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(TRANSFORM expected PREPEND -I)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} DEPFILE ${output}.d VERBATIM
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -std=c++20 --expt-relaxed-constexpr
            --fmad=false  # A fused multiply-add rounds once where the CPU's kernels round twice.
            -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
            ${flags} -gencode=arch=${last},code=${last} ${expected}
            -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
            -MD -MF ${output}.d -o ${output} ${source})
  add_custom_command(OUTPUT ${name}.cc DEPENDS ${output} VERBATIM
    COMMAND ${CUDAToolkit_BIN_DIR}/bin2c --type longlong --name ${name} ${output} > ${name}.cc)
endfunction()
