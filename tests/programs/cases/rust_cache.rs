// The extension of rust_mutex_gil.py.
use std::sync::Mutex;

extern "C" {
    fn PyEval_SaveThread() -> *mut u8;
    fn PyEval_RestoreThread(state: *mut u8);
}

static CACHE: Mutex<u64> = Mutex::new(0);

#[no_mangle]
pub extern "C" fn get() -> u64 {
    *CACHE.lock().unwrap()
}

#[no_mangle]
pub unsafe extern "C" fn fill() {
    let mut entry = CACHE.lock().unwrap();
    let state = PyEval_SaveThread();
    std::thread::sleep(std::time::Duration::from_millis(700));
    PyEval_RestoreThread(state);
    *entry += 1;
}
