const real value = pixel;
