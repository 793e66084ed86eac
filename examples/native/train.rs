//! Trains a model through the C interface: train MODEL DATA OUTPUT
//!
//!     rustc --edition 2021 train.rs $(pkg-config --libs onnxgrad)
use std::ffi::{c_void, CStr, CString};
use std::os::raw::c_char;
use std::process::exit;
use std::ptr::null_mut;

type Raw = *mut c_void;
type Text = *const c_char;
type Outcome<T> = Result<T, String>;

extern "C" {
    fn onnxgrad_error_message(error: Raw) -> Text;
    fn onnxgrad_error_release(error: Raw);
    fn onnxgrad_options_create(options: *mut Raw) -> Raw;
    fn onnxgrad_options_set(options: Raw, key: Text, value: Text) -> Raw;
    fn onnxgrad_options_release(options: Raw);
    fn onnxgrad_tensors_number(tensors: Raw, name: Text, number: *mut f64) -> Raw;
    fn onnxgrad_tensors_release(tensors: Raw);
    fn onnxgrad_data_from_path(path: Text, options: Raw, data: *mut Raw) -> Raw;
    fn onnxgrad_data_release(data: Raw);
    fn onnxgrad_model_load(path: Text, options: Raw, model: *mut Raw) -> Raw;
    fn onnxgrad_model_release(model: Raw);
    fn onnxgrad_trainer_create(model: Raw, options: Raw, trainer: *mut Raw) -> Raw;
    fn onnxgrad_trainer_fit(
        trainer: Raw,
        data: Raw,
        validation: Raw,
        options: Raw,
        on_epoch: Option<extern "C" fn(Raw, Raw)>,
        context: Raw,
        history: *mut Raw,
    ) -> Raw;
    fn onnxgrad_trainer_export(trainer: Raw, path: Text) -> Raw;
    fn onnxgrad_trainer_release(trainer: Raw);
}

/// Owns a handle, and releases it.
struct Handle(Raw, unsafe extern "C" fn(Raw));

impl Drop for Handle {
    fn drop(&mut self) {
        unsafe { (self.1)(self.0) }
    }
}

unsafe fn check(error: Raw) -> Outcome<()> {
    if error.is_null() {
        return Ok(());
    }
    let error = Handle(error, onnxgrad_error_release);
    let message = CStr::from_ptr(onnxgrad_error_message(error.0));
    Err(message.to_string_lossy().into_owned())
}

unsafe fn make(
    release: unsafe extern "C" fn(Raw),
    call: impl FnOnce(*mut Raw) -> Raw,
) -> Outcome<Handle> {
    let mut handle = Handle(null_mut(), release);
    check(call(&mut handle.0))?;
    Ok(handle)
}

fn text(value: &str) -> CString {
    CString::new(value).expect("text has no NUL")
}

unsafe fn options(entries: &[(&str, &str)]) -> Outcome<Handle> {
    let options = make(onnxgrad_options_release, |out| onnxgrad_options_create(out))?;
    for (key, value) in entries {
        let (key, value) = (text(key), text(value));
        check(onnxgrad_options_set(options.0, key.as_ptr(), value.as_ptr()))?;
    }
    Ok(options)
}

unsafe fn train(model: &CStr, data: &CStr, output: &CStr) -> Outcome<f64> {
    let none = null_mut();
    let model = make(onnxgrad_model_release, |out| {
        onnxgrad_model_load(model.as_ptr(), none, out)
    })?;
    let data = make(onnxgrad_data_release, |out| {
        onnxgrad_data_from_path(data.as_ptr(), none, out)
    })?;
    let method = options(&[("optimizer", "adamw"), ("lr", "0.01")])?;
    let trainer = make(onnxgrad_trainer_release, |out| {
        onnxgrad_trainer_create(model.0, method.0, out)
    })?;
    let run = options(&[("epochs", "10"), ("validation", "0.1"), ("quiet", "true")])?;
    let history = make(onnxgrad_tensors_release, |out| {
        onnxgrad_trainer_fit(trainer.0, data.0, none, run.0, None, none, out)
    })?;
    check(onnxgrad_trainer_export(trainer.0, output.as_ptr()))?;
    let (name, mut loss) = (text("val_loss"), 0.0);
    check(onnxgrad_tensors_number(history.0, name.as_ptr(), &mut loss))?;
    Ok(loss)
}

fn main() {
    let paths: Vec<CString> = std::env::args().skip(1).map(|path| text(&path)).collect();
    if paths.len() != 3 {
        eprintln!("usage: train MODEL DATA OUTPUT");
        exit(2);
    }
    match unsafe { train(&paths[0], &paths[1], &paths[2]) } {
        Ok(loss) => println!("val_loss {loss}"),
        Err(message) => {
            eprintln!("error: {message}");
            exit(1);
        }
    }
}
