# Each checks its own result, and exits with 1 if it is wrong, or with 77 if it lacks its GPU.
set(short_examples custom_op gated_moe gradient_table kmeans sparse_attention stream_in_chunks train_in_20_lines)
foreach(example IN LISTS short_examples)
  backreel_program(${example} ${example}.cpp)
endforeach()
target_link_libraries(gradient_table PRIVATE backreel::reference)
backreel_program(vq_autoencoder vq_autoencoder/main.cpp)
if(BACKREEL_WITH_CUDA)
  backreel_program(own_kernel own_kernel.cu)
  set_target_properties(own_kernel PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  list(APPEND short_examples own_kernel)
endif()
if(BACKREEL_WITH_SM90)
  backreel_program(hopper_gemm hopper_gemm.cu)
  backreel_sm90_code(hopper_gemm)
  list(APPEND short_examples hopper_gemm)
endif()
set(BACKREEL_SHORT_EXAMPLES ${short_examples} vq_autoencoder PARENT_SCOPE)
backreel_program(data_parallel data_parallel.cpp)
target_link_libraries(data_parallel PRIVATE backreel_best_world)

# The trainer's parts that published_model/ uses too.
set(support_sources output_file.cpp progress.cpp stop_signals.cpp text.cpp)
list(TRANSFORM support_sources PREPEND train_language_model/)
add_library(trainer_support OBJECT ${support_sources})
backreel_host_code(trainer_support)
target_include_directories(trainer_support PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/distributed/include)
target_link_libraries(trainer_support PUBLIC backreel::backreel)

# Everything of the trainer but main, so that the tests can reach it. Each program links a world after it:
# with MPI, or of one.
set(trainer_sources checkpointer.cpp flags.cpp loss_curve.cpp loss_files.cpp model.cpp ranks.cpp recipe.cpp trainer.cpp
    attention_block.cpp rwkv7_block.cpp)
list(TRANSFORM trainer_sources PREPEND train_language_model/)
add_library(language_model STATIC ${trainer_sources})
backreel_host_code(language_model)
target_link_libraries(language_model PUBLIC trainer_support PRIVATE CLI11::CLI11)
# Optimising CLI11's templates would only slow the build.
set_source_files_properties(train_language_model/flags.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

set(own_text_patterns docs/*.md autograd/*.cpp autograd/*.h core/*.cpp core/*.h cuda/*.cu cuda/*.cuh ops/*.cpp ops/*.h)
list(TRANSFORM own_text_patterns PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB_RECURSE own_text_files CONFIGURE_DEPENDS ${own_text_patterns})
list(PREPEND own_text_files ${PROJECT_SOURCE_DIR}/README.md)
add_custom_command(OUTPUT own_text.txt COMMAND ${CMAKE_COMMAND} -E cat ${own_text_files} > own_text.txt
                   DEPENDS ${own_text_files} COMMENT "Gathering the default training text" VERBATIM)
# A target of its own, so that neither it nor the trainer's sources wait for the library.
add_custom_target(own_text DEPENDS own_text.txt)
set_source_files_properties(train_language_model/own_text.cpp PROPERTIES
                            OBJECT_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/own_text.txt
                            COMPILE_DEFINITIONS OWN_TEXT="${CMAKE_CURRENT_BINARY_DIR}/own_text.txt")

backreel_program(train_language_model train_language_model/main.cpp train_language_model/setup.cpp
                 train_language_model/own_text.cpp)
add_dependencies(train_language_model own_text)
target_link_libraries(train_language_model PRIVATE language_model backreel_best_world)
backreel_install_program(train_language_model)

add_subdirectory(published_model)
