# The public headers, and the one library that they include.
add_library(kvlane_api INTERFACE)
target_include_directories(kvlane_api INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(kvlane_api INTERFACE tl::expected)
target_compile_features(kvlane_api INTERFACE cxx_std_20)

# What all of the project's own code is compiled with.
add_library(kvlane_flags INTERFACE)
target_include_directories(kvlane_flags INTERFACE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_compile_options(kvlane_flags INTERFACE
  -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -Wnon-virtual-dtor
  $<$<BOOL:${KVLANE_WERROR}>:-Werror>
  -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)  # So that ccache's objects serve any checkout.
# A processor with SSSE3 and no SSE4 is too old to be worth a copy of every kernel.
target_compile_definitions(kvlane_flags INTERFACE HWY_DISABLED_TARGETS=HWY_SSSE3)
if(KVLANE_UNITY)
  # GCC takes each file of a unity build for a header.
  target_compile_options(kvlane_flags INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()
if(KVLANE_SANITIZE)
  # ThreadSanitizer warns about the fences in Asio and Highway. With any sanitizer, GCC wrongly finds
  # uninitialized values; the other builds keep that warning.
  add_compile_options(-fsanitize=${KVLANE_SANITIZE} -fno-sanitize-recover=all
                      "$<$<CXX_COMPILER_ID:GNU>:-Wno-tsan;-Wno-maybe-uninitialized>")
  add_link_options(-fsanitize=${KVLANE_SANITIZE})
endif()

# Compiling takes a third less time at -O1 than at -O3, and few parts have a loop that would notice.
if(NOT KVLANE_SANITIZE)
  set(KVLANE_COLD $<$<CONFIG:Release>:-O1>)
  set(KVLANE_WARM $<$<CONFIG:Release>:-O2>)
endif()

# kvlane_part(<name> SOURCES <files> [USES <parts>] [LIBRARIES <private targets>] [HOT|COLD])
#
# Makes the static library kvlane_<name> of the current folder. All parts share their include roots,
# so the compiler can't keep them apart; configuring fails instead when a part includes a header of
# one that it doesn't list. A HOT part has loops over bytes or elements, and a COLD one is on no
# request's path, or spends its time in other parts.
function(kvlane_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "HOT;COLD" "" "SOURCES;USES;LIBRARIES")
  add_library(kvlane_${name} STATIC ${part_SOURCES})
  target_link_libraries(kvlane_${name} PUBLIC kvlane_api PRIVATE kvlane_flags ${part_LIBRARIES})
  if(part_COLD)
    target_compile_options(kvlane_${name} PRIVATE ${KVLANE_COLD})
  elseif(NOT part_HOT)
    target_compile_options(kvlane_${name} PRIVATE ${KVLANE_WARM})
  endif()

  set(linked ${name})
  foreach(used IN LISTS part_USES)
    target_link_libraries(kvlane_${name} PUBLIC kvlane_${used})
    get_target_property(through kvlane_${used} KVLANE_PARTS)
    list(APPEND linked ${through})
  endforeach()
  list(REMOVE_DUPLICATES linked)
  set_target_properties(kvlane_${name} PROPERTIES KVLANE_PARTS "${linked}")
  kvlane_check_includes(${part_USES})
endfunction()

# kvlane_check_includes(<parts>): fails if a file under the current folder includes a header of the
# project's that is not public, not under that folder, and not of one of those parts.
function(kvlane_check_includes)
  set(folders ${CMAKE_CURRENT_SOURCE_DIR})
  foreach(used IN LISTS ARGN)
    get_target_property(folder kvlane_${used} SOURCE_DIR)
    list(APPEND folders ${folder})
  endforeach()

  file(GLOB_RECURSE files *.h *.cc *.cu)
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH beside)
    file(STRINGS ${file} lines REGEX "^# *include [\"<].*/")
    list(TRANSFORM lines REPLACE "^# *include [\"<]([^\">]+).*" "\\1" OUTPUT_VARIABLE headers)
    foreach(header IN LISTS headers)
      foreach(root ${beside} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
        if(EXISTS ${root}/${header})
          kvlane_check_include(${file} ${root}/${header} ${folders})
        endif()
      endforeach()
    endforeach()
  endforeach()
endfunction()

function(kvlane_check_include file header)
  foreach(folder IN LISTS ARGN)
    cmake_path(IS_PREFIX folder ${header} NORMALIZE allowed)
    if(allowed)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "${file} includes ${header}, whose part is not among its USES")
endfunction()
