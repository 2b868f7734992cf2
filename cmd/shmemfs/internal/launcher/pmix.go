package launcher

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The part of the PMIx Standard's ABI that is used here, so that building needs no PMIx.
typedef struct { char nspace[256]; uint32_t rank; } proc_t;
typedef struct { uint16_t type; union { bool flag; char *string; uint32_t uint32; char room[24]; void *aligned; } data; } value_t;
typedef struct { char key[512]; uint32_t flags; value_t value; } info_t;
enum { BOOL = 1, STRING = 3, UINT32 = 14, GLOBAL = 3 };
#define WILDCARD (UINT32_MAX - 1)

static int (*pmix_init)(proc_t *, info_t *, size_t);
static int (*pmix_finalize)(const info_t *, size_t);
static int (*pmix_put)(uint8_t, const char *, value_t *);
static int (*pmix_commit)(void);
static int (*pmix_fence)(const proc_t *, size_t, const info_t *, size_t);
static int (*pmix_get)(const proc_t *, const char *, const info_t *, size_t, value_t **);
static const char *(*pmix_error)(int);
static proc_t me;

static char *load(void) {
	void *l = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
	bool ok = l && (pmix_init = dlsym(l, "PMIx_Init")) && (pmix_finalize = dlsym(l, "PMIx_Finalize")) &&
		(pmix_put = dlsym(l, "PMIx_Put")) && (pmix_commit = dlsym(l, "PMIx_Commit")) && (pmix_fence = dlsym(l, "PMIx_Fence")) &&
		(pmix_get = dlsym(l, "PMIx_Get")) && (pmix_error = dlsym(l, "PMIx_Error_string"));
	return ok ? NULL : strdup(dlerror());
}
static int start(void) { return pmix_init(&me, NULL, 0); }
static int finish(void) { return pmix_finalize(NULL, 0); }
static const char *describe(int status) { return pmix_error(status); }
static int put(const char *key, char *text) {
	value_t value = {STRING, {.string = text}};
	int status = pmix_put(GLOBAL, key, &value);
	return status ? status : pmix_commit();
}
static int fence(void) {
	info_t collect = {"pmix.collect", 0, {BOOL, {.flag = true}}};
	return pmix_fence(NULL, 0, &collect, 1);
}
static int get(uint32_t rank, const char *key, char **text, uint32_t *number) {
	proc_t proc = me;
	value_t *value;
	proc.rank = rank;
	int status = pmix_get(&proc, key, NULL, 0, &value);
	if (status) return status;
	if (value->type == STRING) *text = value->data.string;
	if (value->type == UINT32) *number = value->data.uint32;
	free(value);
	return 0;
}
*/
import "C"

import (
	"fmt"
	"unsafe"
)

// pmix is a client of the PMIx library, of which a process has one.
type pmix struct{ size int }

func pmixError(call string, status C.int) error {
	if status == 0 {
		return nil
	}
	return fmt.Errorf("PMIx_%s: %s", call, C.GoString(C.describe(status)))
}

func openPMIx() (Board, error) {
	if message := C.load(); message != nil {
		defer C.free(unsafe.Pointer(message))
		return nil, fmt.Errorf("%s: install PMIx, or add the launcher's copy to LD_LIBRARY_PATH", C.GoString(message))
	}
	if err := pmixError("Init", C.start()); err != nil {
		return nil, err
	}
	_, size, err := pmixGet(C.WILDCARD, "pmix.job.size")
	return pmix{size}, err
}

func pmixGet(rank C.uint32_t, name string) (string, int, error) {
	key := C.CString(name)
	defer C.free(unsafe.Pointer(key))
	var text *C.char
	var number C.uint32_t
	status := C.get(rank, key, &text, &number)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(text), int(number), pmixError("Get", status)
}

func (p pmix) Size() int { return p.size }

func (pmix) Put(name, value string) error {
	key, text := C.CString("shmemfs."+name), C.CString(value)
	defer C.free(unsafe.Pointer(key))
	defer C.free(unsafe.Pointer(text))
	return pmixError("Put", C.put(key, text))
}

func (pmix) Fence() error { return pmixError("Fence", C.fence()) }

func (pmix) Get(rank int, name string) (string, error) {
	text, _, err := pmixGet(C.uint32_t(rank), "shmemfs."+name)
	return text, err
}

func (pmix) Close() error { return pmixError("Finalize", C.finish()) }
