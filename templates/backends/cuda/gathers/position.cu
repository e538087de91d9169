const real value = {{ values.sample }};
