// A model for ggml 1.0.0, written by `ggmlops convert`.
//
//   cc -O1 model.c -o model -I GGML/include -L GGML_BUILD -lggml -lggml-base -lm
//   ./model model.gguf INPUT_FILE... OUTPUT_FILE...
//
// Each file holds one tensor's bare elements, fastest axis first. MODEL_THREADS sets the CPU's threads.
// Compile with -DMODEL_NO_MAIN to call model_load, model_run and model_free from a program of your own.
//
// Inputs:
$inputs
// Outputs:
$outputs

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"
#include "gguf.h"

#ifdef _WIN32
#define fseek _fseeki64
#endif

enum { MODEL_INPUTS = $input_count, MODEL_OUTPUTS = $output_count, MODEL_NODES = $node_count };

typedef struct ggml_tensor *tensor;

struct model {
    struct ggml_context *weights, *nodes;
    ggml_backend_t backends[2];  // a GPU if there is one, and the CPU
    ggml_backend_buffer_t buffer;
    ggml_backend_sched_t sched;
    struct ggml_cgraph *graph;
    tensor inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS + 1];
    bool has_failed;
};

static inline tensor weight(struct model *m, const char *name, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    tensor found = ggml_get_tensor(m->weights, name), wanted = ggml_new_tensor_4d(m->nodes, type, ne0, ne1, ne2, ne3);
    if (found && found->type == type && ggml_are_same_shape(found, wanted)) return found;
    fprintf(stderr, "the file has no tensor %s of the right shape and of type %s\n", name, ggml_type_name(type));
    m->has_failed = true;
    return wanted;
}

static inline tensor input(struct model *m, int number, const char *name, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    m->inputs[number] = ggml_set_name(ggml_new_tensor_4d(m->nodes, type, ne0, ne1, ne2, ne3), name);
    ggml_set_input(m->inputs[number]);
    return m->inputs[number];
}

static inline void output(struct model *m, int number, tensor result) {
    ggml_set_output(m->outputs[number] = result);
    ggml_build_forward_expand(m->graph, result);
}

static void build_graph(struct model *m) {
    struct ggml_context *ctx = m->nodes;

$graph
}

static bool read_weights(struct model *m, const struct gguf_context *gguf, const char *path) {
    FILE *file = ggml_fopen(path, "rb");
    bool is_whole = file != NULL;
    for (int64_t k = 0; is_whole && k < gguf_get_n_tensors(gguf); k++) {
        tensor each = ggml_get_tensor(m->weights, gguf_get_tensor_name(gguf, k));
        size_t size = ggml_nbytes(each);
        if (!size) continue;
        void *data = malloc(size);
        is_whole = data && each->buffer && !fseek(file, gguf_get_data_offset(gguf) + gguf_get_tensor_offset(gguf, k), SEEK_SET) &&
                   fread(data, 1, size, file) == size;
        if (is_whole) ggml_backend_tensor_set(each, data, 0, size);
        free(data);
    }
    if (file) fclose(file);
    return is_whole;
}

void model_free(struct model *m) {
    ggml_backend_sched_free(m->sched);
    ggml_backend_buffer_free(m->buffer);
    ggml_free(m->nodes);
    ggml_free(m->weights);
    for (int k = 0; k < 2; k++) ggml_backend_free(m->backends[k]);
    free(m);
}

// NULL if it fails. With no `threads`, the CPU takes ggml's default number.
struct model *model_load(const char *path, int threads) {
    struct model *m = calloc(1, sizeof *m);
    if (!m) return NULL;
    ggml_backend_load_all();
    int count = 0;
    if ((m->backends[count] = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_GPU, NULL))) count++;
    ggml_backend_t cpu = m->backends[count++] = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    struct gguf_context *gguf = cpu ? gguf_init_from_file(path, (struct gguf_init_params){true, &m->weights}) : NULL;
    if (gguf && threads > 0) {
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
        ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"))(cpu, threads);
    }
    if (gguf && (m->buffer = ggml_backend_alloc_ctx_tensors(m->weights, m->backends[0])))
        ggml_backend_buffer_set_usage(m->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    m->has_failed = !gguf || !read_weights(m, gguf, path);
    gguf_free(gguf);
    if (!m->has_failed) {
        size_t room = MODEL_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(MODEL_NODES, false);
        m->nodes = ggml_init((struct ggml_init_params){room, NULL, true});
        m->graph = ggml_new_graph_custom(m->nodes, MODEL_NODES, false);
        build_graph(m);
        m->sched = ggml_backend_sched_new(m->backends, NULL, count, MODEL_NODES, false, true);
    }
    if (!m->has_failed && ggml_backend_sched_alloc_graph(m->sched, m->graph)) return m;
    model_free(m);
    return NULL;
}

// Each pointer is to all the bytes of its tensor.
bool model_run(struct model *m, void *const *inputs, void *const *outputs) {
    for (int k = 0; k < MODEL_INPUTS; k++)  // one that nothing reads has no memory
        if (m->inputs[k]->buffer) ggml_backend_tensor_set(m->inputs[k], inputs[k], 0, ggml_nbytes(m->inputs[k]));
    if (ggml_backend_sched_graph_compute(m->sched, m->graph) != GGML_STATUS_SUCCESS) return false;
    for (int k = 0; k < MODEL_OUTPUTS; k++) ggml_backend_tensor_get(m->outputs[k], outputs[k], 0, ggml_nbytes(m->outputs[k]));
    return true;
}

#ifndef MODEL_NO_MAIN
static void require(bool condition, const char *problem, const char *path) {
    if (condition) return;
    fprintf(stderr, "%s %s\n", problem, path);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 2 + MODEL_INPUTS + MODEL_OUTPUTS) {
        fprintf(stderr, "usage: %s MODEL.gguf, then files for %d inputs and %d outputs\n", argv[0], MODEL_INPUTS, MODEL_OUTPUTS);
        return 2;
    }
    const char *threads = getenv("MODEL_THREADS");
    struct model *m = model_load(argv[1], threads ? atoi(threads) : 0);
    require(m, "cannot load", argv[1]);
    char **paths = argv + 2;
    void *data[MODEL_INPUTS + MODEL_OUTPUTS + 1] = {0};
    for (int k = 0; k < MODEL_INPUTS + MODEL_OUTPUTS; k++) {
        size_t size = ggml_nbytes(k < MODEL_INPUTS ? m->inputs[k] : m->outputs[k - MODEL_INPUTS]);
        require((data[k] = malloc(size + 1)), "no memory for", paths[k]);
        if (k >= MODEL_INPUTS) continue;
        FILE *file = ggml_fopen(paths[k], "rb");
        require(file, "cannot open", paths[k]);
        require(fread(data[k], 1, size + 1, file) == size, "the input's size is not that of", paths[k]);
        fclose(file);
    }
    require(model_run(m, data, data + MODEL_INPUTS), "cannot compute", argv[1]);
    for (int k = MODEL_INPUTS; k < MODEL_INPUTS + MODEL_OUTPUTS; k++) {
        size_t size = ggml_nbytes(m->outputs[k - MODEL_INPUTS]);
        FILE *file = ggml_fopen(paths[k], "wb");
        require(file && fwrite(data[k], 1, size, file) == size && !fclose(file), "cannot write", paths[k]);
    }
    for (int k = 0; k < MODEL_INPUTS + MODEL_OUTPUTS; k++) free(data[k]);
    model_free(m);
    return 0;
}
#endif
