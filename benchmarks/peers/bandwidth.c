// Read memory as fast as one thread can: the limit on decoding one stream.
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64)));

// Walks `streams` equal parts of an aligned buffer side by side, which keeps more loads in flight than one walk does.
// It returns a checksum so that the compiler cannot drop the reads.
uint64_t read_memory(const Line* data, size_t bytes, size_t streams) {
  const size_t lines = bytes / sizeof(Line) / streams;
  Line sum = {0};
  for (size_t i = 0; i + 2 <= lines; i += 2) {
    for (size_t stream = 0; stream < streams; stream++) sum ^= data[stream * lines + i] ^ data[stream * lines + i + 1];
  }
  uint64_t checksum = 0;
  for (int lane = 0; lane < 8; lane++) checksum ^= sum[lane];
  return checksum;
}
