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
  $<$<BOOL:${KVLANE_WERROR}>:-Werror>)
if(KVLANE_SANITIZE)
  # ThreadSanitizer warns about the fences in Asio and Highway.
  add_compile_options(-fsanitize=${KVLANE_SANITIZE} -fno-sanitize-recover=all
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${KVLANE_SANITIZE})
endif()

# kvlane_part(<name> SOURCES <files> [USES <parts>] [LIBRARIES <private targets>])
#
# Makes the static library kvlane_<name>. All parts share one include root, so the compiler can't
# keep them apart; configuring fails instead when a part includes one that it doesn't use, itself
# or through another.
function(kvlane_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;USES;LIBRARIES")
  add_library(kvlane_${name} STATIC ${part_SOURCES})
  target_link_libraries(kvlane_${name} PUBLIC kvlane_api PRIVATE kvlane_flags ${part_LIBRARIES})

  set(allowed ${name})
  foreach(used IN LISTS part_USES)
    target_link_libraries(kvlane_${name} PUBLIC kvlane_${used})
    get_target_property(through kvlane_${used} KVLANE_PARTS)
    list(APPEND allowed ${through})
  endforeach()
  set_target_properties(kvlane_${name} PROPERTIES KVLANE_PARTS "${allowed}")
  kvlane_check_includes(${allowed})
endfunction()

# Fails if a file under the current folder includes a part that is not among the arguments.
function(kvlane_check_includes)
  file(GLOB_RECURSE files *.h *.cc)
  foreach(file IN LISTS files)
    file(STRINGS ${file} lines REGEX "^#include \"[a-z]+/")
    foreach(line IN LISTS lines)
      string(REGEX REPLACE "^#include \"([a-z]+)/.*" "\\1" included "${line}")
      if(NOT included STREQUAL "kvlane" AND NOT included IN_LIST ARGN)
        message(FATAL_ERROR "${file} may not use the part '${included}'")
      endif()
    endforeach()
  endforeach()
endfunction()
