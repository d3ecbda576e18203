/* The C side of transcribe.py. It prints what is said in a WAV file of 16-bit samples at the model's rate. */
#include <string.h>

#include "settings.h"
#include "text_models.h"

enum { WINDOW = MODEL_LISTEN_IN_SOUND_COUNT, PCM = 1, EXTENSIBLE = 0xFFFE };

struct sound { const int16_t *samples; size_t frames, channels; };

static float window[WINDOW], heard[MODEL_READ_IN_HEARD_COUNT];

static struct sound read_wav(const char *path) {
    struct { uint16_t kind, channels; uint32_t rate, bytes_a_second; uint16_t frame_bytes, bits; } format = {0};
    size_t bytes;
    const char *file = read_file(path, &bytes);
    if (bytes < 12 || memcmp(file, "RIFF", 4) || memcmp(file + 8, "WAVE", 4)) fail(path, "is not a WAV file");
    for (size_t at = 12, length; at + 8 <= bytes; at += 8 + length + length % 2) {
        uint32_t stated;
        memcpy(&stated, file + at + 4, 4);
        length = stated < bytes - at - 8 ? stated : bytes - at - 8; /* what writes to a pipe cannot know the length */
        if (!memcmp(file + at, "fmt ", 4) && length >= sizeof format) memcpy(&format, file + at + 8, sizeof format);
        if (memcmp(file + at, "data", 4)) continue;
        if ((format.kind != PCM && format.kind != EXTENSIBLE) || format.bits != 16 || format.rate != RATE || !format.channels) {
            fprintf(stderr, "%s has %d-bit samples at %lu Hz: convert it to 16-bit PCM at %d Hz\n", path, format.bits, (unsigned long)format.rate, RATE);
            exit(1);
        }
        return (struct sound){(const int16_t *)(file + at + 8), length / 2 / format.channels, format.channels};
    }
    fail(path, "has no sound");
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage", "transcribe SOUND.wav");
    const struct sound sound = read_wav(argv[1]);
    start_model();

    for (size_t first = 0; first < sound.frames; first += WINDOW) {
        memset(window, 0, sizeof window);
        for (size_t at = 0; at < WINDOW && first + at < sound.frames; at++)
            for (size_t channel = 0; channel < sound.channels; channel++)
                window[at] += sound.samples[(first + at) * sound.channels + channel] / 32768.0f / sound.channels;
        check(model_listen(&pool, weights, state, workspace, window, heard), "listening");

        int64_t ids[] = {PROMPT}, count = sizeof ids / sizeof *ids, token;
        check(model_state_init(weights, state), "emptying the cache");
        for (int64_t left = ROOM - count; left > 0; left--, ids[0] = token, count = 1) {
            check(model_read(&pool, weights, state, workspace, count, ids, heard, &token), "writing");
            if (token == END) break;
            print_token(token);
        }
    }
    putchar('\n');
    model_pool_stop(&pool);
    return 0;
}
