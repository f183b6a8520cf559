add_executable(lockstep_bench_products products.c)
target_link_libraries(lockstep_bench_products PRIVATE lockstep lockstep_options ${DNNL_LIBRARY})
set_target_properties(lockstep_bench_products PROPERTIES OUTPUT_NAME products
                                                         RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
