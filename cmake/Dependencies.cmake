# Every dependency comes from the system. A missing one is named with the package that holds it.

macro(kvlane_require name debian_package)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "kvlane needs ${name} ${ARGN}. On Debian and Ubuntu it is in "
                        "${debian_package}; `./dev setup` installs everything that is needed.")
  endif()
endmacro()

# Makes the target PkgConfig::<name>.
macro(kvlane_require_pkg_config name debian_package version)
  pkg_check_modules(${name} QUIET IMPORTED_TARGET ${name}>=${version})
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "kvlane needs ${name} ${version} or later. On Debian and Ubuntu it is in "
                        "${debian_package}; `./dev setup` installs everything that is needed.")
  endif()
endmacro()

find_package(Threads REQUIRED)
kvlane_require(PkgConfig pkg-config)
kvlane_require(tl-expected libexpected-dev)
kvlane_require(fmt libfmt-dev)
kvlane_require(spdlog libspdlog-dev)
kvlane_require(nlohmann_json nlohmann-json3-dev)
kvlane_require(OpenSSL libssl-dev 3.0 COMPONENTS Crypto)
kvlane_require(prometheus-cpp prometheus-cpp-dev CONFIG)
kvlane_require(Boost "libboost1.81-dev or a later libboost-dev" 1.81 CONFIG)
kvlane_require_pkg_config(libhwy libhwy-dev 1.0.3)
kvlane_require_pkg_config(libpcre2-8 libpcre2-dev 10.30)
kvlane_require_pkg_config(libxxhash libxxhash-dev 0.8.0)

# kvlane_transport_library(<NAME> <pkg-config name> <Debian package> <version>): makes the option
# KVLANE_<NAME>, and sets KVLANE_HAS_<NAME>.
macro(kvlane_transport_library NAME name debian_package version)
  set(KVLANE_${NAME} AUTO CACHE STRING "ON, OFF, or AUTO: if ${name} ${version} or later is found")
  if(KVLANE_${NAME} STREQUAL "AUTO")
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${name}>=${version})
    set(KVLANE_HAS_${NAME} ${${name}_FOUND})
  elseif(KVLANE_${NAME})
    kvlane_require_pkg_config(${name} ${debian_package} ${version})
    set(KVLANE_HAS_${NAME} ON)
  endif()
endmacro()

kvlane_transport_library(UCX ucx libucx-dev 1.13)
kvlane_transport_library(LIBFABRIC libfabric libfabric-dev 1.17)
if(NOT KVLANE_HAS_UCX AND NOT KVLANE_HAS_LIBFABRIC)
  message(FATAL_ERROR "kvlane needs UCX 1.13 or libfabric 1.17, or later ones. On Debian and Ubuntu "
                      "they are in libucx-dev and libfabric-dev; `./dev setup` installs both.")
endif()

find_program(KVLANE_CCACHE ccache)
if(KVLANE_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${KVLANE_CCACHE})
endif()
