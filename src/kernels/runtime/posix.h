/* The POSIX calls that the thread pool makes, mapped to Win32 equivalents on Windows. */
#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <windows.h>
#undef near
#undef far
/* MinGW's headers do not mark these as imports, which linking straight to a DLL needs. */
#pragma clang diagnostic ignored "-Wdll-attribute-on-redeclaration"
WINBASEAPI void WINAPI AcquireSRWLockExclusive(PSRWLOCK);
WINBASEAPI void WINAPI ReleaseSRWLockExclusive(PSRWLOCK);

typedef HANDLE pthread_t;
typedef SRWLOCK pthread_mutex_t;
typedef CONDITION_VARIABLE pthread_cond_t;
#define pthread_create(thread, attributes, run, argument) \
    (!(*(thread) = CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)(void *)(run), argument, 0, NULL)))
#define pthread_join(thread, result) (WaitForSingleObject(thread, INFINITE), CloseHandle(thread))
#define pthread_mutex_init(mutex, attributes) InitializeSRWLock(mutex)
#define pthread_mutex_lock AcquireSRWLockExclusive
#define pthread_mutex_unlock ReleaseSRWLockExclusive
#define pthread_cond_init(condition, attributes) InitializeConditionVariable(condition)
#define pthread_cond_wait(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define pthread_cond_broadcast WakeAllConditionVariable
#define sched_yield SwitchToThread
#define getpid GetCurrentProcessId
#define vx_get_monotonic_time() (1e-3 * GetTickCount64())
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>

#define vx_get_monotonic_time() \
    ({ struct timespec now_; clock_gettime(CLOCK_MONOTONIC, &now_); now_.tv_sec + 1e-9 * now_.tv_nsec; })
#endif
