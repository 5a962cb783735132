nanobind_add_module(_choose NOMINSIZE bindings.cpp choose.cpp predictions.cpp)
target_compile_features(_choose PRIVATE cxx_std_17)
if(MSVC)
  target_compile_options(_choose PRIVATE /fp:precise)
else()
  # No contraction, so that every vector width rounds alike; no traps, so that loops with selects vectorise.
  target_compile_options(_choose PRIVATE -ffp-contract=off -fno-trapping-math)
endif()
install(TARGETS _choose LIBRARY DESTINATION unspool)
