# Nothing here is built unless a library below is wanted.
function(backreel_distributed_module target)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  backreel_host_code(${target})
  target_include_directories(${target} PRIVATE include ../autograd/include ../ops/include)
endfunction()

backreel_distributed_module(backreel_ranks
  communicator.cpp data_parallel.cpp gpus.cpp group.cpp launcher.cpp reducer.cpp replica.cpp
  single_rank_network.cpp)
backreel_distributed_module(backreel_no_mpi mpi/absent.cpp)
backreel_distributed_module(backreel_no_nccl nccl/absent.cpp)

# The same API with a world of one only, so that the project's own programs need no MPI. It is not installed.
add_library(backreel_world_of_one STATIC EXCLUDE_FROM_ALL
  $<TARGET_OBJECTS:backreel_ranks> $<TARGET_OBJECTS:backreel_no_mpi> $<TARGET_OBJECTS:backreel_no_nccl>)
target_include_directories(backreel_world_of_one PUBLIC include)
target_link_libraries(backreel_world_of_one PUBLIC backreel)

if(NOT BACKREEL_WITH_MPI)
  add_library(backreel_best_world ALIAS backreel_world_of_one)
  return()
endif()

backreel_distributed_module(backreel_mpi
  mpi/all_reduce_queue.cpp mpi/cpu_collectives.cpp mpi/job.cpp mpi/mpi_network.cpp mpi/reduce_rows.cpp)
target_link_libraries(backreel_mpi PRIVATE MPI::MPI_CXX)

backreel_library(backreel_distributed $<TARGET_OBJECTS:backreel_ranks> $<TARGET_OBJECTS:backreel_mpi>)
add_library(backreel_best_world ALIAS backreel_distributed)
target_link_libraries(backreel_distributed PUBLIC backreel MPI::MPI_CXX)
backreel_public_headers(backreel_distributed)

if(BACKREEL_WITH_NCCL)
  backreel_distributed_module(backreel_nccl nccl/gpu_collectives.cpp)
  target_link_libraries(backreel_nccl PRIVATE NCCL::nccl CUDA::cudart_static)
  target_sources(backreel_distributed PRIVATE $<TARGET_OBJECTS:backreel_nccl>)
  target_link_libraries(backreel_distributed PRIVATE NCCL::nccl CUDA::cudart_static)
else()
  target_sources(backreel_distributed PRIVATE $<TARGET_OBJECTS:backreel_no_nccl>)
endif()
