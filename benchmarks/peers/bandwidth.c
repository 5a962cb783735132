// Read memory as fast as one thread can: the limit on decoding one stream.
#include <stddef.h>
#include <stdint.h>

// One register. The compiler passes a wider vector through the stack, and then that is what gets timed.
#if defined(__AVX512F__)
#define WORD_BYTES 64
#elif defined(__AVX2__)
#define WORD_BYTES 32
#else
#define WORD_BYTES 16
#endif
typedef uint64_t Word __attribute__((vector_size(WORD_BYTES)));

// Walks `streams` equal parts of an aligned buffer side by side, which keeps more loads in flight than one walk does.
// It returns a checksum so that the compiler cannot drop the reads.
uint64_t read_memory(const Word* data, size_t bytes, size_t streams) {
  const size_t words = bytes / 64 / streams * (64 / sizeof(Word));
  Word sum = {0};
  for (size_t i = 0; i + 2 <= words; i += 2) {
    for (size_t stream = 0; stream < streams; stream++) sum ^= data[stream * words + i] ^ data[stream * words + i + 1];
  }
  uint64_t checksum = 0;
  for (size_t lane = 0; lane < sizeof(Word) / 8; lane++) checksum ^= sum[lane];
  return checksum;
}
