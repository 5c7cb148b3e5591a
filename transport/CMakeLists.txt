kvlane_part(transport
  SOURCES slot_pool.cc transport.cc
          ucx/context.cc ucx/links.cc ucx/ring.cc ucx/settings.cc ucx/ucx_transport.cc
          ucx/wire.cc ucx/worker.cc
  USES memory
  LIBRARIES PkgConfig::ucx ${CMAKE_DL_LIBS})
