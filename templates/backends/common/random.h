// Random numbers come from counters, not from a stream, so they are the same on any target and any
// number of threads, and the backward pass can draw them again.
SCALAR_FUNCTION unsigned scramble(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;  // MurmurHash3's finaliser
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

SCALAR_FUNCTION unsigned noise_bits(unsigned key, unsigned position, unsigned stream, unsigned element) {
  const unsigned sample = scramble(scramble(scramble(key + 1) + stream) + position);
  return scramble(scramble(sample + element) ^ sample);
}
