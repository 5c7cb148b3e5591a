kvlane_part(transport
  SOURCES backend.cc bypass.cc card_watch.cc cards.cc endpoint.cc hub.cc interfaces.cc limits.cc
          loop.cc pool_reach.cc receiver.cc ring.cc sender.cc slot_pool.cc staging.cc transport.cc
          window.cc wire.cc
  USES core device memory
  LIBRARIES ${CMAKE_DL_LIBS})

if(KVLANE_HAS_UCX)
  target_sources(kvlane_transport PRIVATE
    ucx/context.cc ucx/listeners.cc ucx/settings.cc ucx/traits.cc ucx/worker.cc)
  target_link_libraries(kvlane_transport PRIVATE PkgConfig::ucx)
  set_property(SOURCE transport.cc APPEND PROPERTY COMPILE_DEFINITIONS KVLANE_HAS_UCX)
endif()

# Only its headers: the library is loaded when an agent first needs it.
if(KVLANE_HAS_LIBFABRIC)
  target_sources(kvlane_transport PRIVATE
    fabric/api.cc fabric/backend.cc fabric/connected_port.cc fabric/datagram_port.cc
    fabric/domain.cc fabric/fabric_endpoint.cc fabric/port.cc fabric/provider.cc fabric/sockets.cc
    fabric/verbs_cache.cc)
  target_include_directories(kvlane_transport SYSTEM PRIVATE ${libfabric_INCLUDE_DIRS})
  set_property(SOURCE transport.cc APPEND PROPERTY COMPILE_DEFINITIONS KVLANE_HAS_LIBFABRIC)
endif()
