/* XXH3-64 of 129 to 240 bytes, so that the demo's baseline needs no library to be installed. */
#ifndef RESCIND_XXH3_MID_SIZE_H
#define RESCIND_XXH3_MID_SIZE_H

#include <stdint.h>
#include <string.h>

static const uint64_t XXH3_SECRET[] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA,
};

static inline uint64_t fold_16_bytes(const unsigned char *bytes, size_t secret_at) {
    uint64_t data[2], key[2];
    memcpy(data, bytes, 16), memcpy(key, (const char *)XXH3_SECRET + secret_at, 16);
    unsigned __int128 product = (unsigned __int128)(data[0] ^ key[0]) * (data[1] ^ key[1]);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t avalanche(uint64_t hash) {
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9u;
    return hash ^ hash >> 32;
}

static inline uint64_t XXH3_64bits(const unsigned char *bytes, size_t length) {
    if (length < 129 || length > 240) return 0;
    uint64_t hash = length * 0x9E3779B185EBCA87u;
    for (size_t at = 0; at < 128; at += 16) hash += fold_16_bytes(bytes + at, at);
    hash = avalanche(hash);
    for (size_t at = 128; at + 16 <= length; at += 16) hash += fold_16_bytes(bytes + at, at - 125);
    return avalanche(hash + fold_16_bytes(bytes + length - 16, 119));
}

#endif
