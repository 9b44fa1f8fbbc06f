//! The boxed kernel that stands between the dispatcher and the backends.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use commtrace_recorder::Caller;
use commtrace_schemas::ThreadId;
use pyo3::prelude::*;

use super::ivalue::{self, IValue, Vector};
use super::{symbol, work};
use crate::call::{Call, What};
use crate::forms::Form;
use crate::routes;
use crate::session::Session;
use crate::stacks::mix;

/// `c10::BoxedKernel::InternalBoxedKernelFunction`. The first word of an `OperatorHandle` points to its entry.
type BoxedFunction = unsafe extern "C-unwind" fn(functor: usize, op: *const usize, keys: u64, stack: *mut Vector);

/// The start of a `c10::KernelFunction`.
#[repr(C)]
struct KernelFunction {
    functor: usize,
    boxed: BoxedFunction,
}

/// Room for a C++ object whose size is not known.
type Opaque = [usize; 64];

struct Api {
    has_kernel: unsafe extern "C-unwind" fn(entry: usize, key: u16) -> bool,
    kernel_for: unsafe extern "C-unwind" fn(entry: usize, key: u16) -> *const KernelFunction,
    report_no_kernel: unsafe extern "C-unwind" fn(entry: usize, key: u16) -> !,
    new_library: unsafe extern "C" fn(*const c_char, *const c_char, *const c_char, line: u32, *mut usize) -> i32,
    delete_library: unsafe extern "C" fn(library: usize) -> i32,
    /// The empty `optional<CppSignature>` comes in two registers, and the null `unique_ptr` by reference.
    new_function: unsafe extern "C-unwind" fn(*mut Opaque, kernel: *mut Opaque, usize, usize, schema: *mut usize),
    drop_function: unsafe extern "C-unwind" fn(*mut Opaque),
    register: unsafe extern "C-unwind" fn(library: usize, name: *const c_char, *mut Opaque, mode: i32) -> usize,
    /// The backends' dispatch keys, most urgent first, each after its bits in a key set. Last come the keys of kernels
    /// that serve every backend, which have no bits.
    backends: Vec<(u64, u16)>,
    forms: Vec<Form>,
}

static API: OnceLock<Api> = OnceLock::new();

impl Api {
    /// The most urgent backend's key in a key set. The list is long, and a thread's next op most often has the same.
    #[inline]
    fn backend_of(&self, keys: u64) -> u16 {
        thread_local!(static LAST: Cell<Option<(u64, u16)>> = const { Cell::new(None) });
        LAST.get().filter(|&(last, _)| last == keys).map_or_else(
            || {
                let key = self.backends.iter().find(|&&(bits, _)| keys & bits == bits).map_or(0, |&(_, key)| key);
                LAST.set(Some((keys, key)));
                key
            },
            |(_, key)| key,
        )
    }
}

macro_rules! kernels {
    ($($index:literal)*) => { [$(kernel::<$index> as BoxedFunction),*] };
}
/// A function for each op, since the dispatcher hands a plain function no state.
const KERNELS: &[BoxedFunction] = &kernels!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39
);

/// The registered kernels. Dropping it removes them.
pub struct Kernels(usize);

impl Kernels {
    /// Only the first call's `forms` and `backends` count: a process has one torch.
    ///
    /// # Safety
    ///
    /// This build of torch must have passed the self-test, or this process must be the self-test.
    pub unsafe fn install(forms: Vec<Form>, backends: Vec<(u64, u16)>) -> Result<Self, String> {
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            return Err("the native hook is for x86-64 and aarch64".to_owned());
        } else if forms.len() > KERNELS.len() {
            return Err(format!("torch has {} ops, and the native hook has room for {}", forms.len(), KERNELS.len()));
        }
        ivalue::link()?;
        work::link()?;
        let api = link(forms, backends)?;
        let (api, mut library) = (API.get_or_init(|| api), 0);
        // SAFETY: the strings outlive the library, and the rest is as the self-test has shown.
        unsafe {
            if (api.new_library)(c"c10d".as_ptr(), c"BackendSelect".as_ptr(), c"commtrace".as_ptr(), 0, &mut library)
                != 0
            {
                return Err("torch refused a library of kernels".to_owned());
            }
            for (form, &boxed) in api.forms.iter().zip(KERNELS) {
                let name = CString::new(&*form.name).unwrap_or_default();
                let (mut kernel, mut function): (Opaque, Opaque) = ([0; _], [0; _]);
                kernel.as_mut_ptr().cast::<KernelFunction>().write(KernelFunction { functor: 0, boxed });
                (api.new_function)(&mut function, &mut kernel, 0, 0, &mut 0);
                (api.register)(library, name.as_ptr(), &mut function, 0);
                (api.drop_function)(&mut function);
            }
        }
        Ok(Self(library))
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the library came from `new_library`, and is deleted once.
        API.get().map(|api| unsafe { (api.delete_library)(self.0) });
    }
}

fn link(forms: Vec<Form>, backends: Vec<(u64, u16)>) -> Result<Api, String> {
    // SAFETY: the mangled names spell out the types.
    Ok(unsafe {
        Api {
            has_kernel: symbol("_ZNK3c104impl13OperatorEntry23hasKernelForDispatchKeyENS_11DispatchKeyE")?,
            kernel_for: symbol("_ZNK3c104impl13OperatorEntry20kernelForDispatchKeyENS_11DispatchKeyE")?,
            report_no_kernel: symbol("_ZNK3c104impl13OperatorEntry11reportErrorENS_11DispatchKeyE")?,
            new_library: symbol("aoti_torch_library_init_impl")?,
            delete_library: symbol("aoti_torch_delete_library_object")?,
            new_function: symbol(
                "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEE\
                 St10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE",
            )?,
            drop_function: symbol("_ZN5torch11CppFunctionD1Ev")?,
            register: symbol("_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE")?,
            backends,
            forms,
        }
    })
}

#[unsafe(link_section = ".text.hot")]
unsafe extern "C-unwind" fn kernel<const OP: usize>(_: usize, op: *const usize, keys: u64, stack: *mut Vector) {
    // SAFETY: the dispatcher calls this as a boxed kernel of the op for which it was registered.
    unsafe { intercept(OP, op, keys, stack) }
}

/// # Safety
///
/// The arguments must be those of a boxed call of the op at `index` in the forms.
#[inline(never)]
#[unsafe(link_section = ".text.hot")]
unsafe fn intercept(index: usize, op: *const usize, keys: u64, stack: *mut Vector) {
    let api = API.get().unwrap_or_else(|| API.wait());
    let key = api.backend_of(keys);
    // SAFETY: the stack ends with the op's arguments before the backend's kernel runs, and with its results after.
    unsafe {
        let for_any_backend = api.backends.iter().filter(|&&(bits, _)| bits == 0).map(|&(_, key)| key);
        let Some(key) = std::iter::once(key).chain(for_any_backend).find(|&key| (api.has_kernel)(*op, key)) else {
            (api.report_no_kernel)(*op, key)
        };
        let backend = &*(api.kernel_for)(*op, key);
        let (form, values) = (&api.forms[index], (*stack).as_slice());
        let below = values.len().saturating_sub(form.arity);
        let mut call = None;
        Session::with(|session| enter(session, form, keys, &values[below..], &mut call));
        (backend.boxed)(backend.functor, op, keys, stack);
        let Some(call) = &mut call else { return };
        let work = (*stack).as_slice()[below..].last().and_then(IValue::custom_class);
        if let Some((handle, work)) = call.leave_with(false, work.is_some()).zip(work) {
            work::adopt(work, handle);
        }
    }
}

#[inline]
fn enter(
    session: &'static Session,
    form: &Form,
    keys: u64,
    arguments: &[IValue],
    call: &mut Option<Call>,
) -> Option<()> {
    let hash = session.may_repeat().then(|| hash(session, form, keys, arguments)).flatten();
    match hash.and_then(|(hash, thread)| Some((session.enter_again(hash)?, thread))) {
        Some((ticket, thread)) => *call = Some(Call::new(session, thread, What::Op(ticket))),
        None => *call = enter_anew(session, form, arguments, hash.map(|(hash, _)| hash)),
    }
    Some(())
}

/// Of all that makes one call's record like another's. With it comes the caller's thread.
#[inline]
fn hash(session: &'static Session, form: &Form, keys: u64, arguments: &[IValue]) -> Option<(u64, ThreadId)> {
    let (group, Caller { thread, stack, .. }) =
        (arguments.get(form.group)?.custom_class()?, session.caller_with_stack(None));
    session.note_handled(thread);
    let call = [std::ptr::from_ref(form).addr() as u64, keys, group as u64, routes::version()];
    let rest = [stack.map_or(u64::MAX, |it| it.0.into()), form.reduce_op(arguments).map_or(0, u64::from)];
    let mut hash = call.into_iter().chain(rest).fold(1, |hash, value| mix(hash ^ value).wrapping_add(1));
    arguments.iter().try_for_each(|argument| argument.hash(&mut hash)).map(|()| (hash, thread))
}

#[inline(never)]
fn enter_anew(session: &'static Session, form: &Form, arguments: &[IValue], hash: Option<u64>) -> Option<Call> {
    let boxed = arguments.get(form.group)?;
    let group = boxed.custom_class()?;
    let route = session.routes.get(group).or_else(|| {
        Python::try_attach(|py| boxed.to_python(py).map(|boxed| session.meet_group(&boxed)));
        session.routes.get(group)
    })?;
    session.enter_op(form, arguments, route, hash)
}
