// The device ggmlops0, preloaded into a program that uses ggml 1.0 as shared libraries.
//
// It stands in for ggml's list of devices, and hands each call to `ggmlops run`: see wire.py. Requests are
// written into shared memory, and wait there until one needs an answer. A tensor's `data` is only a number.
// The device's host buffers lie in that memory too, so their tensors go to and from a GPU with no other copy.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// ggml's structs, as far as they are used here. `is_as_declared` holds them to the library.

typedef struct { void *name, *count, *device, *procedure; } RegistryCalls;
typedef struct { int api; RegistryCalls calls; void *context; } Registry;
typedef struct {
    void *name, *description, *memory, *type, *properties, *new_backend, *buffer_type, *host_buffer_type, *from_host;
    void *supports_op, *supports_buffer_type, *others[4];
} DeviceCalls;
typedef struct { DeviceCalls calls; Registry *registry; void *context; } Device;
typedef struct { const char *name, *description; size_t free, total; int type; const char *id; bool async, host_buffer, can[2], mmap; } Properties;
typedef struct { void *name, *allocate, *allocate_many, *alignment, *largest, *sizes[2], *is_host; } BufferTypeCalls;
typedef struct { BufferTypeCalls calls; Device *device; void *context; } BufferType;
typedef struct { void *free, *base, *init, *fill, *set, *get, *copies[3], *clear, *others[4]; } BufferCalls;
typedef struct { BufferCalls calls; BufferType *type; void *context; size_t size; int usage; } Buffer;
typedef struct { void *name, *free, *set, *get, *copies[3], *synchronize, *plans[4], *compute, *others[3]; } BackendCalls;
typedef struct { const char *guid; BackendCalls calls; Device *device; void *context; } Backend;
typedef struct Tensor {
    int type;
    Buffer *buffer;
    int64_t ne[4], nb[4];
    int32_t op, op_params[16], flags;
    struct Tensor *src[10], *view_src;
    size_t view_offs;
    char *data, name[64], rest[16];
} Tensor;
typedef struct {
    int size, n_nodes, n_leafs;
    Tensor **nodes, **others[3];
    int32_t *uses;  // by the slot of a tensor in this hash set:
    size_t slots;
    uint32_t *taken;
    Tensor **keys;
    int order;
    uint64_t uid;
} Graph;
enum { CPU, GPU, INTEGRATED_GPU };

static void *library;
#define GGML(result, name, ...) ((result (*)(__VA_ARGS__))dlsym(library, "ggml_" #name))

// The channel.

enum { HELLO, MEMORY, ALLOCATE, FREE, WRITE, FILL, READ, SUPPORTS, REPLAY, COMPUTE, WAIT, ALLOCATE_HOST, FREE_HOST };
enum { FAILED = -1, UNKNOWN_GRAPH = 2, NO_BUFFER = -1, PROBE = -2 };
enum { REQUESTS = 1 << 30, PIECE = 1 << 23, SMALL = 1 << 16, VERDICTS = 1 << 16, GRAPHS = 1 << 8 };
static const size_t WINDOW = 4ull << 30;  // the requests, and then the host buffers
typedef struct { uint64_t kind, nbytes, numbers[3]; } Request;
typedef struct { const Tensor *address; int32_t uses; int16_t usage, is_node; Tensor tensor; } Record;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int channel, spins;
static pid_t owner;
static char *window, description[256];
static size_t filled;
static bool is_running;  // a graph may be

static void stop(const char *why) {
    fprintf(stderr, "ggmlops: %s\n", why);
    _exit(1);
}

static void *room(size_t nbytes) {
    if (getpid() != owner) stop("ggmlops0 cannot be used after a fork");
    if (nbytes > REQUESTS - 8 - filled) stop("a graph takes more than 1 GiB to describe");
    filled += nbytes + 7 & ~7;
    return window + filled - (nbytes + 7 & ~7);
}

static Request *request(int kind, uint64_t a, uint64_t b, uint64_t c) {
    return memcpy(room(sizeof(Request)), &(Request){kind, 0, {a, b, c}}, sizeof(Request));
}

// Sends all the requests, and gives the answer to the last. Any bytes that go with it start the window.
static int64_t answer(void) {
    int64_t word = filled, done;
    filled = 0;
    while ((done = send(channel, &word, 8, MSG_NOSIGNAL)) < 0 && errno == EINTR) {}
    for (int tries = 0; done == 8 && (done = recv(channel, &word, 8, tries < spins ? MSG_DONTWAIT : 0)) < 0; tries++)
        if (errno == EAGAIN || errno == EINTR) done = 8;
    if (done != 8) stop("`ggmlops run` has gone, and with it the memory of ggmlops0");
    return word;
}

static int64_t ask(int kind, uint64_t a, uint64_t b, uint64_t c) {
    pthread_mutex_lock(&lock);
    request(kind, a, b, c);
    int64_t word = answer();
    pthread_mutex_unlock(&lock);
    return word;
}

static void open_channel(const char *path) {
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int memory = memfd_create("ggmlops", MFD_CLOEXEC);
    union { struct cmsghdr head; char bytes[CMSG_SPACE(sizeof memory)]; } passed = {{CMSG_LEN(sizeof memory), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&passed.head), &memory, sizeof memory);
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1}, .msg_iovlen = 1, .msg_control = &passed, .msg_controllen = sizeof passed};
    channel = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (ftruncate(memory, WINDOW) || (window = mmap(0, WINDOW, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0)) == MAP_FAILED ||
        connect(channel, (struct sockaddr *)&address, sizeof address) || sendmsg(channel, &message, MSG_NOSIGNAL) != 1) {
        perror("ggmlops: cannot reach `ggmlops run`");
        _exit(1);
    }
    close(memory);
    owner = getpid();
}

// Graphs.

static void describe(Request *head, const Tensor *tensor, int uses, bool is_node) {
    Buffer *buffer = tensor->buffer;  // a loader asks about weights with a buffer of no size
    *(Record *)room(sizeof(Record)) = (Record){tensor, uses, !buffer ? NO_BUFFER : buffer->size ? buffer->usage : PROBE, is_node, *tensor};
    head->nbytes += sizeof(Record);
    for (int k = 0; is_node && k < 10; k++)
        if (tensor->src[k]) describe(head, tensor->src[k], 0, false);
    if (tensor->view_src) describe(head, tensor->view_src, 0, false);
}

// In the whole graph, of which this may be a part.
static int uses_of(const Graph *graph, const Tensor *node) {
    for (size_t k = 0; graph->uses && k < graph->slots; k++) {
        size_t slot = (((size_t)node >> 4) + k) % graph->slots;
        if (!(graph->taken[slot / 32] >> slot % 32 & 1)) break;
        if (graph->keys[slot] == node) return graph->uses[slot];
    }
    return 0;
}

static uint64_t mixed(uint64_t hash, uint64_t word) {
    unsigned __int128 product = (unsigned __int128)(hash + word ^ 0x9E3779B97F4A7C15) * (hash + word ^ 0xC2B2AE3D27D4EB4F);
    return product ^ product >> 64;
}

// No word waits for the one before it.
static uint64_t with_words(uint64_t hash, const void *words, int count) {
    uint64_t sum = 0, word;
    for (int k = 0; k < count; k++, hash += 0xD6E8FEB86659FD93) sum += mixed(hash, *(uint64_t *)memcpy(&word, words + 8 * k, 8));
    return sum;
}

static uint64_t with_layout(uint64_t hash, const Tensor *tensor) {
    return with_words(hash + 0x100000001 * (2 * tensor->type + (tensor->buffer && !tensor->buffer->size)), tensor->ne, 8);
}

// Of all that `describe` sends and a plan depends on.
static uint64_t with_tensor(uint64_t hash, const Tensor *tensor, bool is_node) {
    hash = mixed(with_layout(hash, tensor), tensor->buffer ? tensor->buffer->usage : NO_BUFFER);
    hash = with_words(hash + (size_t)tensor, is_node ? (void *)&tensor->op : &tensor->view_src, is_node ? 22 : 3);
    for (int k = 0; is_node && k < 10; k++)
        if (tensor->src[k]) hash = with_tensor(hash, tensor->src[k], false);
    return tensor->view_src ? with_tensor(hash, tensor->view_src, false) : hash;
}

// A graph that is built again has another uid, but the same digest.
static uint64_t digest_of(const Graph *graph) {
    static struct { uint64_t uid, digest; } known[GRAPHS], *kept;
    kept = known + graph->uid % GRAPHS;
    if (graph->uid && kept->uid == graph->uid) return kept->digest;
    kept->uid = graph->uid;
    kept->digest = 0;
    for (int k = 0; k < graph->n_nodes; k++)
        kept->digest += with_tensor(mixed((uint64_t)k << 32, uses_of(graph, graph->nodes[k])), graph->nodes[k], true);
    return kept->digest;
}

static int compute(Backend *backend, Graph *graph) {
    pthread_mutex_lock(&lock);
    uint64_t digest = digest_of(graph);
    request(REPLAY, digest, 0, 0);
    int status = answer();
    if (status == UNKNOWN_GRAPH) {
        Request *head = request(COMPUTE, digest, 0, 0);
        for (int k = 0; k < graph->n_nodes; k++) describe(head, graph->nodes[k], uses_of(graph, graph->nodes[k]), true);
        status = answer();
    }
    is_running = true;
    pthread_mutex_unlock(&lock);
    return status;
}

static void await_answer(void) {
    if (answer() == FAILED) stop("the error came where ggml has no status for one");
    is_running = false;
}

static void synchronize(Backend *backend) {
    pthread_mutex_lock(&lock);
    if (is_running) request(WAIT, 0, 0, 0), await_answer();
    pthread_mutex_unlock(&lock);
}

// ggml's scheduler asks several times about each node of each graph, so the verdicts are kept.
static bool supports_op(Device *device, const Tensor *node) {
    static uint64_t verdicts[VERDICTS];
    uint64_t hash = with_layout(with_words(mixed(0, 2 * node->op + !node->view_src), node->op_params, 8), node);
    for (int k = 0; k < 10; k++)
        if (node->src[k]) hash = with_layout(mixed(hash, 2 * k + (node->src[k] == node)), node->src[k]);
    uint64_t *kept = verdicts + (hash >> 1) % VERDICTS;
    pthread_mutex_lock(&lock);
    if (*kept >> 1 != hash >> 1) {
        describe(request(SUPPORTS, 0, 0, 0), node, 0, true);
        *kept = hash & ~1ull | answer() == 1;
    }
    bool verdict = *kept & 1;
    pthread_mutex_unlock(&lock);
    return verdict;
}

// Buffers.

static bool is_in_window(const char *data) { return (size_t)data - (size_t)window < WINDOW; }
static void *base(Buffer *buffer) { return buffer->context; }
static void free_buffer(Buffer *buffer) { ask(FREE, (uint64_t)buffer->context, 0, 0); }
static void clear(Buffer *buffer, uint8_t value) { ask(FILL, (uint64_t)buffer->context, buffer->size, value); }
static void fill(Buffer *buffer, Tensor *tensor, uint8_t value, size_t offset, size_t size) { ask(FILL, (uint64_t)tensor->data + offset, size, value); }

static void set(Buffer *buffer, Tensor *tensor, const char *data, size_t offset, size_t size) {
    pthread_mutex_lock(&lock);
    if (size > SMALL && is_in_window(data)) {
        request(WRITE, (uint64_t)tensor->data + offset, data - window, size);
        answer();
    } else for (size_t at = 0, count; at < size; at += count) {
        count = size - at < PIECE ? size - at : PIECE;
        request(WRITE, (uint64_t)tensor->data + offset + at, filled + sizeof(Request), count)->nbytes = count;
        memcpy(room(count), data + at, count);
        if (filled >= PIECE) answer();
    }
    pthread_mutex_unlock(&lock);
}

static void get(void *any, const Tensor *tensor, char *data, size_t offset, size_t size) {
    pthread_mutex_lock(&lock);
    if (is_in_window(data)) {
        request(READ, (uint64_t)tensor->data + offset, data - window, size);
        await_answer();
    } else for (size_t at = 0, count; at < size; at += count) {
        count = size - at < PIECE ? size - at : PIECE;
        request(READ, (uint64_t)tensor->data + offset + at, 0, count);
        await_answer();
        memcpy(data + at, window, count);
    }
    pthread_mutex_unlock(&lock);
}

static Buffer *allocate(BufferType *type, size_t size) {
    int64_t start = ask(ALLOCATE, size, 0, 0);
    BufferCalls calls = {.free = free_buffer, .base = base, .fill = fill, .set = set, .get = get, .clear = clear};
    return start == FAILED ? 0 : GGML(Buffer *, backend_buffer_init, BufferType *, BufferCalls, int64_t, size_t)(type, calls, start, size);
}

static void free_host(Buffer *buffer) { ask(FREE_HOST, (char *)buffer->context - window, 0, 0); }

// What does not fit the window is ordinary memory.
static Buffer *allocate_host(BufferType *type, size_t size) {
    int64_t start = ask(ALLOCATE_HOST, size, 0, 0);
    if (start == FAILED) return GGML(Buffer *, backend_buft_alloc_buffer, void *, size_t)(GGML(void *, backend_cpu_buffer_type, void)(), size);
    Buffer *buffer = GGML(Buffer *, backend_cpu_buffer_from_ptr, void *, size_t)(window + start, size);
    buffer->type = type;
    buffer->calls.free = free_host;
    return buffer;
}

// The device.

static Device ours;
static const char *name(void *any) { return "ggmlops0"; }
static const char *host_name(void *any) { return "ggmlops0_Host"; }
static const char *described(void *any) { return description; }
static const char *registry_name(void *any) { return "ggmlops"; }
static size_t one(void *any) { return 1; }
static size_t alignment(void *any) { return 256; }
static size_t largest(void *any) { return ask(MEMORY, 2, 0, 0); }
static int type(void *any) { return GPU; }
static Device *only_device(void *any, size_t index) { return &ours; }
static void memory(void *any, size_t *free, size_t *total) { *free = ask(MEMORY, 0, 0, 0), *total = ask(MEMORY, 1, 0, 0); }

static void properties(void *any, Properties *found) {
    *found = (Properties){name(any), description, .type = GPU, .host_buffer = true, .mmap = true};
    memory(any, &found->free, &found->total);
}

static Backend *new_backend(Device *device, const char *options) {
    Backend made = {"ggmlops backend", {.name = name, .free = free, .get = get, .synchronize = synchronize, .compute = compute}, device};
    return memcpy(malloc(sizeof made), &made, sizeof made);
}

static BufferType own_type = {{.name = name, .allocate = allocate, .alignment = alignment, .largest = largest}, &ours};
static BufferType host_type = {{.name = host_name, .allocate = allocate_host, .alignment = alignment, .is_host = one}, &ours};
static BufferType *buffer_type(void *any) { return &own_type; }
static BufferType *host_buffer_type(void *any) { return &host_type; }
static bool supports_buffer_type(void *any, BufferType *type) { return type == &own_type; }
static Registry registry = {3, {registry_name, one, only_device}};
static Device ours = {{name, described, memory, type, properties, new_backend, buffer_type, host_buffer_type, 0, supports_op, supports_buffer_type}, &registry};

// Slots have moved between builds of one API version. So what ggml's own objects hold at each struct's end is
// compared with what its functions say of them.
static bool is_as_declared(Device *theirs) {
    if (GGML(size_t, tensor_overhead, void)() != 32 + sizeof(Tensor)) return false;
    if (theirs->registry != GGML(void *, backend_dev_backend_reg, void *)(theirs) || theirs->registry->api != registry.api) return false;
    size_t empty = GGML(size_t, graph_overhead_custom, size_t, bool)(0, false);  // with a hash set of 2 slots
    if (empty != 32 + (sizeof(Graph) + 2 * sizeof(int32_t) + 2 * sizeof(Tensor *) + sizeof(uint32_t) + 15 & ~15)) return false;
    BufferType *host = GGML(void *, backend_cpu_buffer_type, void)();
    Buffer *buffer = GGML(void *, backend_buft_alloc_buffer, void *, size_t)(host, 512);
    Backend *backend = GGML(void *, backend_dev_init, void *, void *)(theirs, 0);
    bool fits = host->calls.is_host && !host->calls.largest && buffer->type == host && buffer->size == 512 && backend->device == theirs;
    GGML(void, backend_free, void *)(backend);
    GGML(void, backend_buffer_free, void *)(buffer);
    return fits;
}

// ggml's list of devices, with ours first and no other GPU: llama.cpp would split a model over all of them.

static size_t (*their_count)(void);
static Device *(*their_get)(size_t);
static __thread bool is_asking;  // ggml checks an index against the count, which would be ours

static Device *their_device(size_t index) {
    is_asking = true;
    Device *device = their_get(index);
    is_asking = false;
    return device;
}

static int find_library(struct dl_phdr_info *info, size_t size, void *unused) {
    library = strstr(info->dlpi_name, "libggml") ? dlopen(info->dlpi_name, RTLD_LAZY | RTLD_NOLOAD) : 0;
    return library && (their_count = dlsym(library, "ggml_backend_dev_count"));
}

static void find(void) {
    if (!dl_iterate_phdr(find_library, 0)) stop("cannot find libggml among the program's libraries");
    their_get = dlsym(library, "ggml_backend_dev_get");
}

static int type_of(Device *device) { return GGML(int, backend_dev_type, void *)(device); }

static void greet(void) {
    const char *(*version)(void) = dlsym(library, "ggml_version"), *path = getenv("GGMLOPS_SOCKET");
    const char *text = version ? version() : "";
    size_t cpu = their_count() - 1;
    while (cpu && type_of(their_device(cpu)) != CPU) cpu--;
    open_channel(path ? path : "");
    request(HELLO, !strncmp(text, "1.0.", 4) && is_as_declared(their_device(cpu)), 0, 0)->nbytes = strlen(text);
    memcpy(room(strlen(text)), text, strlen(text));
    if ((spins = answer()) == FAILED) _exit(2);  // the other side has said why
    memcpy(description, window, sizeof description - 1);
}

Device *ggml_backend_dev_get(size_t index) {
    static pthread_once_t found = PTHREAD_ONCE_INIT, greeted = PTHREAD_ONCE_INIT;
    pthread_once(&found, find);
    if (!their_count()) return 0;  // the program has yet to load its backends
    pthread_once(&greeted, greet);
    for (size_t k = 0, wanted = index; wanted && k < their_count(); k++) {
        int type = type_of(their_device(k));
        if (type != GPU && type != INTEGRATED_GPU && !--wanted) return their_device(k);
    }
    return index ? 0 : &ours;
}

size_t ggml_backend_dev_count(void) {
    if (is_asking) return their_count();
    size_t count = 0;
    while (ggml_backend_dev_get(count)) count++;
    return count;
}

Device *ggml_backend_dev_by_name(const char *wanted) {
    Device *device;
    for (size_t k = 0; (device = ggml_backend_dev_get(k)) && strcasecmp(GGML(const char *, backend_dev_name, void *)(device), wanted); k++) {}
    return device;
}

Device *ggml_backend_dev_by_type(int wanted) {
    Device *device;
    for (size_t k = 0; (device = ggml_backend_dev_get(k)) && type_of(device) != wanted; k++) {}
    return device;
}
