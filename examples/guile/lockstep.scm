;;; Lockstep for GNU Guile 3.0, through the foreign function interface and nothing but lockstep.h.
;;;
;;; Every declared op becomes a procedure, so import the module with a prefix:
;;;
;;;   (use-modules ((lockstep) #:prefix lk:))
;;;   (lk:sum (lk:ones '(2 3)) 1 #:keepdim #t)
;;;
;;; Dimensions count from 0, as in C. A failure throws 'lockstep-error with the runtime's message.
(define-module (lockstep)
  #:use-module (ice-9 match)
  #:use-module (rnrs bytevectors)
  #:use-module (srfi srfi-1)
  #:use-module (srfi srfi-4)
  #:use-module (srfi srfi-9)
  #:use-module (system foreign)
  #:use-module (system foreign-library)
  #:export (tensor? shape tensor->list grad backward rank world-size
            make-reducer reducer-tag make-optimizer sgd-step! zero-grad! run-rank))

(define library (load-foreign-library "liblockstep.so.1"))

(define (c-function name result . parameters)
  (foreign-library-function library name #:return-type result #:arg-types parameters))

(define error-message (c-function "lk_error_message" '*))

(define (text pointer) (pointer->string pointer -1 "UTF-8"))
(define (c-string string) (string->pointer string "UTF-8"))

;; The same for a function that returns a status.
(define (checked name . parameters)
  (let ((function (apply c-function name int parameters)))
    (lambda arguments
      (unless (zero? (apply function arguments))
        (scm-error 'lockstep-error name "~a" (list (text (error-message))) #f)))))

((checked "lk_init"))

;;; Memory

;; The collector cannot see an address that is stored in a C struct, so whatever a call's structs point to is
;; held here until the call returns.
(define in-use (make-fluid))

(define-syntax-rule (holding objects body)
  (with-fluids ((in-use objects)) body))

(define (pointer-array pointers)
  (bytevector->pointer (list->u64vector (map pointer-address pointers))))

;; Guile runs finalizers on a thread of their own, even while the main one is inside the runtime. lockstep.h
;; allows that for the functions that release an object, so they can be the finalizers themselves.
(define (owned address release)
  (make-pointer address (foreign-library-pointer library release)))

;; Calls `fill` with the address of a variable, and takes the object that it leaves there.
(define (take-result release fill)
  (let ((variable (u64vector 0)))
    (fill (bytevector->pointer variable))
    (owned (u64vector-ref variable 0) release)))

;;; Tensors

(define-record-type <tensor> (make-tensor pointer) tensor? (pointer tensor-pointer))

(define c-shape (c-function "lk_tensor_shape" '* '*))
(define c-numel (c-function "lk_tensor_numel" int64 '*))
(define c-dtype (c-function "lk_tensor_dtype" int '*))
(define dtype-size (c-function "lk_dtype_size" int64 int))
(define c-retain (c-function "lk_tensor_retain" '* '*))
(define c-grad (c-function "lk_tensor_grad" '* '*))
(define c-read (checked "lk_tensor_read" '* '*))
(define c-backward (checked "lk_backward" '* '* uint8))

;; Nor can the collector see a tensor's bytes. Told of them, it runs before dead tensors pile up.
(define register-allocation (foreign-library-function #f "scm_gc_register_allocation" #:arg-types (list size_t)))

(define (adopt pointer)
  (register-allocation (* (c-numel pointer) (dtype-size (c-dtype pointer))))
  (make-tensor pointer))

(define (share pointer)
  (adopt (owned (pointer-address (c-retain pointer)) "lk_tensor_release")))

(define (shape tensor)
  (holding tensor
    (match (parse-c-struct (c-shape (tensor-pointer tensor)) (cons int (make-list 12 int64)))
      ((ndim . sizes) (take sizes ndim)))))

(define (tensor->list tensor)
  "The elements in row-major order, as inexact numbers."
  (let* ((wide ((op "copy_") ((op "empty") (shape tensor) #:dtype 'float64) ((op "detach") tensor)))
         (elements (make-f64vector (c-numel (tensor-pointer wide)))))
    (c-read (tensor-pointer wide) (bytevector->pointer elements))
    (f64vector->list elements)))

(define (grad tensor)
  "The gradient, or #f."
  (holding tensor
    (let ((pointer (c-grad (tensor-pointer tensor))))
      (and (not (null-pointer? pointer)) (share pointer)))))

(define (backward loss)
  (c-backward (tensor-pointer loss) %null-pointer 0))

;;; Ops

;; An lk_value's kind, its count and its contents, which are a pointer or a number. The kinds are lockstep.h's.
(define (encode value)
  (match value
    ((? tensor?) (list 1 0 (tensor-pointer value)))
    (((? tensor? tensors) ..1) (list 2 (length tensors) (pointer-array (map tensor-pointer tensors))))
    ((? boolean?) (list 3 0 (if value 1 0)))
    ((? exact-integer?) (list 4 0 value))
    ((? real?) (list 5 0 (exact->inexact value)))
    (((? exact-integer? integers) ...) (list 6 (length integers) (bytevector->pointer (list->s64vector integers))))
    ((? string?) (list 7 0 (c-string value)))
    ((? symbol?) (encode (symbol->string value)))
    (_ (scm-error 'wrong-type-arg #f "An op cannot take ~s" (list value) (list value)))))

;; Gives each argument as its name, followed by its encoding.
(define (encode-all arguments)
  (match arguments
    (() '())
    (((? keyword? key) value . rest)
     (cons (cons (c-string (symbol->string (keyword->symbol key))) (encode value)) (encode-all rest)))
    ((value . rest) (cons (cons %null-pointer (encode value)) (encode-all rest)))))

(define value-bytes 32)

(define (pack encoded)
  (let ((bytes (make-bytevector (* value-bytes (length encoded)) 0)))
    (for-each
     (match-lambda*
       (((name kind count contents) at)
        (bytevector-s32-native-set! bytes at kind)
        (bytevector-u64-native-set! bytes (+ at 8) (pointer-address name))
        (bytevector-s64-native-set! bytes (+ at 16) count)
        (cond ((pointer? contents) (bytevector-u64-native-set! bytes (+ at 24) (pointer-address contents)))
              ((exact? contents) (bytevector-s64-native-set! bytes (+ at 24) contents))
              (else (bytevector-ieee-double-native-set! bytes (+ at 24) contents)))))
     encoded (iota (length encoded) 0 value-bytes))
    (bytevector->pointer bytes)))

(define c-call (checked "lk_op_call" '* '* int '*))
(define clear-list (c-function "lk_tensor_list_clear" void '*))

(define (call-op handle gives-list? arguments)
  (let ((encoded (encode-all arguments))
        (results (make-c-struct (list '* int64 uint8) (list %null-pointer 0 0))))
    (holding (cons arguments encoded) (c-call handle (pack encoded) (length encoded) results))
    (match (parse-c-struct results (list '* int64 uint8))
      ((items count truth)
       (let ((tensors (if (zero? count) '() (map share (parse-c-struct items (make-list count '*))))))
         (clear-list results)
         (cond (gives-list? tensors)
               ((null? tensors) (positive? truth))
               (else (apply values tensors))))))))

(define exports (module-public-interface (current-module)))

(define (op name) (module-ref exports (string->symbol name)))

;; The ops go straight into the interface, since names such as max and exp would hide Scheme's own in here.
(let ((op-at (c-function "lk_op_at" '* int))
      (name-of (c-function "lk_op_name" '* '*))
      (signature-of (c-function "lk_op_signature" '* '*))
      (help-of (c-function "lk_op_help" '* '*)))
  (for-each
   (lambda (handle)
     (let* ((name (string->symbol (text (name-of handle))))
            (signature (text (signature-of handle)))
            (gives-list? (string-suffix? "-> tensors" signature))
            (procedure (lambda arguments (call-op handle gives-list? arguments))))
       (set-procedure-property! procedure 'name name)
       (set-procedure-property! procedure 'documentation (string-append signature "\n" (text (help-of handle))))
       (module-define! exports name procedure)))
   (map op-at (iota ((c-function "lk_op_count" int))))))

;;; Training

(define-record-type <reducer> (wrap-reducer pointer) reducer? (pointer reducer-pointer))
(define-record-type <optimizer> (wrap-optimizer pointer) optimizer? (pointer optimizer-pointer))

(define rank (c-function "lk_job_rank" int))
(define world-size (c-function "lk_job_size" int))
(define c-tag (checked "lk_reducer_tag" '* '* '*))
(define c-step (checked "lk_optimizer_step_sgd" '* '*))
(define c-zero-grad (checked "lk_optimizer_zero_grad" '*))

;; Calls `use` with an lk_tensor_list.
(define (call-with-list tensors use)
  (let ((items (pointer-array (map tensor-pointer tensors))))
    (holding (cons items tensors) (use (make-c-struct (list '* int64) (list items (length tensors)))))))

(define (make-reducer named-parameters)
  "Averages gradients over all ranks. It takes an association list from names, as strings, to parameters."
  (let ((new (checked "lk_reducer_new" '* '* '* '*))
        (names (map (compose c-string car) named-parameters)))
    (call-with-list (map cdr named-parameters)
      (lambda (parameters)
        (wrap-reducer
         (take-result "lk_reducer_release"
                      (lambda (out) (holding names (new parameters (pointer-array names) %null-pointer out)))))))))

(define (reducer-tag reducer output)
  "An alias of a model's output, through which backward averages the gradients."
  (adopt (take-result "lk_tensor_release"
                      (lambda (out) (c-tag (reducer-pointer reducer) (tensor-pointer output) out)))))

(define (make-optimizer tensors)
  (let ((new (checked "lk_optimizer_new" '* '*)))
    (call-with-list tensors
      (lambda (parameters)
        (wrap-optimizer (take-result "lk_optimizer_free" (lambda (out) (new parameters out))))))))

(define* (sgd-step! optimizer lr #:key (momentum 0) (weight-decay 0))
  (c-step (optimizer-pointer optimizer)
          (make-c-struct (list double double double double uint8) (list lr momentum 0 weight-decay 0))))

(define (zero-grad! optimizer)
  (c-zero-grad (optimizer-pointer optimizer)))

(define (run-rank thunk)
  "Calls THUNK as the whole work of this rank. If it fails, the launcher gets the cause, and the process exits."
  (catch #t
    (lambda () (thunk) ((checked "lk_job_finish")))
    (lambda (key . arguments)
      (when (eq? key 'quit) (apply throw key arguments))
      (let ((report (string-trim-right
                     (call-with-output-string (lambda (port) (print-exception port #f key arguments))))))
        (force-output)
        (when (zero? ((c-function "lk_job_report_failure" uint8 '*) (c-string report)))
          (format (current-error-port) "~a~%" report))
        ((c-function "lk_job_abort" void))
        (exit 1)))))
