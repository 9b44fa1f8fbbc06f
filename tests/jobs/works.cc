// Classes of Work as a third party's backend could have them. make(NAME) gives one, and finish() uses and destroys it.
// With OTHER_HEADERS, it has only one that was built against a Work with a virtual function more.
#include <chrono>
#include <string>

#ifdef OTHER_HEADERS
namespace c10d {
struct Work {
    virtual ~Work();
    virtual void added() {}
    virtual bool wait(std::chrono::milliseconds);
};
}
#else
#include <torch/csrc/distributed/c10d/Work.hpp>
#endif

#define TEN(name) ONE(name##0) ONE(name##1) ONE(name##2) ONE(name##3) ONE(name##4) \
                  ONE(name##5) ONE(name##6) ONE(name##7) ONE(name##8) ONE(name##9)
#define HUNDRED(name) TEN(name##0) TEN(name##1) TEN(name##2) TEN(name##3) TEN(name##4) \
                      TEN(name##5) TEN(name##6) TEN(name##7) TEN(name##8) TEN(name##9)
#define ONE(name) virtual bool name() { return true; }

using Timeout = std::chrono::milliseconds;

struct Plain : c10d::Work { bool wait(Timeout) override { return true; } };
struct Long : c10d::Work { HUNDRED(a) bool wait(Timeout) override { return a99(); } };

#ifdef OTHER_HEADERS
extern "C" c10d::Work *make(const char *) {
    // Its size is unknown here, so it is never constructed. Only its first word is looked at.
    extern void *vtable[] asm("_ZTV4Long");
    static void *object[64] = {vtable + 2};
    return reinterpret_cast<c10d::Work *>(object);
}
struct Anchor : Long { Anchor(); };
Anchor::Anchor() {}
extern "C" bool finish(c10d::Work *work) { return work->wait(Timeout(0)); }
#else
struct Mixin { virtual ~Mixin() = default; ONE(mixed) long value = 7; };
struct Endless : c10d::Work { HUNDRED(a) HUNDRED(b) HUNDRED(c) bool wait(Timeout) override { return c99(); } };
struct MixedAfter : Plain, Mixin { bool wait(Timeout) override { return mixed() && value == 7; } };
struct MixedBefore : Mixin, Plain {};
struct Diamond : c10d::Work, virtual Mixin { bool wait(Timeout) override { return value == 7; } };

extern "C" void *make(const char *name) {
    std::string kind = name;
    if (kind == "Mixin") return new Mixin;
    return kind == "Plain"         ? static_cast<c10d::Work *>(new Plain)
           : kind == "Long"        ? static_cast<c10d::Work *>(new Long)
           : kind == "Endless"     ? static_cast<c10d::Work *>(new Endless)
           : kind == "MixedAfter"  ? static_cast<c10d::Work *>(new MixedAfter)
           : kind == "MixedBefore" ? static_cast<c10d::Work *>(new MixedBefore)
                                   : static_cast<c10d::Work *>(new Diamond);
}

extern "C" bool finish(c10d::Work *work) {
    bool is_right = work->wait() && typeid(*work) != typeid(c10d::Work);
    delete work;
    return is_right;
}
#endif
