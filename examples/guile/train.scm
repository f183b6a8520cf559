;;; Fits y = 2a - 3b + 1 on several ranks, to the same bits as ../train.c.
;;;
;;;   export GUILE_EXTENSIONS_PATH=$(pkg-config --variable=libdir lockstep)
;;;   lockstep run -n 2 --no-python guile --no-auto-compile -L . train.scm
(use-modules ((lockstep) #:prefix lk:))

(define steps 300)
(define rows 16)

;; Every rank starts from the same values.
(define weight (lk:zeros '(1 2) #:requires_grad #t))
(define bias (lk:zeros '(1) #:requires_grad #t))

(define (targets-of x)
  (let ((a (lk:narrow x 1 0 1))
        (b (lk:narrow x 1 1 1)))
    (lk:add (lk:sub (lk:mul a 2) (lk:mul b 3)) 1)))

(define (step! reducer optimizer)
  (let* ((x (lk:randn (list rows 2)))   ; until they are seeded, ranks draw different numbers
         (output (lk:reducer-tag reducer (lk:linear x weight bias))))
    (lk:backward (lk:mse_loss output (targets-of x)))
    (lk:sgd-step! optimizer 0.01)
    (lk:zero-grad! optimizer)))

(lk:run-rank
 (lambda ()
   (let ((reducer (lk:make-reducer `(("weight" . ,weight) ("bias" . ,bias))))
         (optimizer (lk:make-optimizer (list weight bias))))
     (do ((i 0 (1+ i))) ((= i steps))
       (step! reducer optimizer))
     (apply format #t "y = ~a a + ~a b + ~a~%" (append (lk:tensor->list weight) (lk:tensor->list bias))))))
