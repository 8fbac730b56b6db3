#include "common/seal.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "common/oci/digest.h"

/* The sealed form is the nonce, the tag, and then the encrypted bytes. */
#define NONCE_SIZE 12
#define TAG_SIZE 16
#define HEAD_SIZE (NONCE_SIZE + TAG_SIZE)

#define KEY_FILE_MIN_SIZE 16
#define KEY_FILE_MAX_SIZE (4 * KIB)

bool seal_key_read(const char *path, struct seal_key *out, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (!file_read_text(path, KEY_FILE_MAX_SIZE, &text, err))
        return false;

    /* Servers must agree even if an editor gave one copy a newline. */
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    if (text.length < KEY_FILE_MIN_SIZE)
        return fail(err, ERR_INVALID,
                    "%s is shorter than %d bytes" FIX "write it with: openssl rand -hex 32", path,
                    KEY_FILE_MIN_SIZE);
    memcpy(out->bytes, digest_of(DIGEST_SHA256, text.data, text.length).bytes, sizeof out->bytes);
    explicit_bzero(text.data, text.length);
    return true;
}

/* Encrypts or decrypts in place. */
static bool transform(const struct seal_key *key, struct buf *sealed, bool sealing)
{
    uint8_t *nonce = (uint8_t *)sealed->data, *tag = nonce + NONCE_SIZE, *body = tag + TAG_SIZE;
    EVP_CIPHER_CTX *cipher = must(EVP_CIPHER_CTX_new());
    int length;

    bool ok = EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key->bytes, nonce, sealing) &&
              EVP_CipherUpdate(cipher, body, &length, body, (int)(sealed->length - HEAD_SIZE)) &&
              (sealing || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, TAG_SIZE, tag)) &&
              EVP_CipherFinal_ex(cipher, body + length, &length) &&
              (!sealing || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, TAG_SIZE, tag));

    EVP_CIPHER_CTX_free(cipher);
    return ok;
}

char *seal(const struct seal_key *key, const void *bytes, size_t length)
{
    AUTO(buf_drop) struct buf sealed = { 0 };
    struct buf text = { 0 };

    random_bytes(buf_extend(&sealed, HEAD_SIZE), HEAD_SIZE);
    buf_add(&sealed, bytes, length);
    if (!transform(key, &sealed, true))
        abort();
    base64_encode(&text, sealed.data, sealed.length);
    return buf_take(&text);
}

bool unseal(const struct seal_key *key, const char *text, struct buf *out)
{
    if (!base64_decode(out, text) || out->length < HEAD_SIZE || !transform(key, out, false))
        return false;
    out->length -= HEAD_SIZE;
    memmove(out->data, out->data + HEAD_SIZE, out->length);
    explicit_bzero(out->data + out->length, HEAD_SIZE);
    return true;
}
